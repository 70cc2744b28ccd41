"""How far 4 bits move the predictions of trained weights, beside llama.cpp's: KL divergence from float32.

The weights are SmolLM2's, rewritten as ERNIE 4.5. Neither text plays a part in calibration. Needs the `peers` extra.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

import exaone_ernie
from common import Results, parser
from drafts import PROMPTS, trained
from exaone_ernie.hub_upload.calibration_text import own_text
from exaone_ernie.hub_upload.quantize import quantize, role_of
from exaone_ernie.hub_upload.rounding import rounded
from exaone_ernie.measure import bytes_per_token
from llama_peer import Llama, gguf_for

ANSWER_TOKENS, PROSE_PIECES, PROSE_TOKENS = 168, 4, 512
# K-quants need a width that 256 divides.
PEERS = {"360M": ["Q4_0"], "1.7B": ["Q4_K_M"]}


class Passage(NamedTuple):
    ids: Tensor
    first: int  # the first position whose prediction counts


def texts(model: Any, tokenizer: Any) -> dict[str, list[Passage]]:
    """The model's sampled answers, and prose that people wrote: Python's language reference."""
    prompts = [prompt for kind, prompts in PROMPTS.items() for prompt in prompts if kind != "copying"]
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(1)
    rows = model.generate(**inputs, do_sample=True, min_new_tokens=ANSWER_TOKENS, max_new_tokens=ANSWER_TOKENS)
    lengths = inputs["attention_mask"].sum(1).tolist()
    longest = sorted(topics.values(), key=len)[-PROSE_PIECES:]
    return {
        "answers": [Passage(ids[-ANSWER_TOKENS - n : -1], n - 1) for ids, n in zip(rows, lengths)],
        "prose": [Passage(torch.tensor(tokenizer.encode(text[:4000])[:PROSE_TOKENS]), 0) for text in longest],
    }


def predictions(logits_of: Callable[[Tensor], Tensor], passages: list[Passage]) -> list[Tensor]:
    return [logits_of(ids)[first:].float().log_softmax(-1) for ids, first in passages]


def ours(folder: Path, **options: Any) -> tuple[Callable[[Tensor], Tensor], float]:
    model = exaone_ernie.from_pretrained(folder, **options)
    return lambda ids: model(ids[None], use_cache=False).logits[0], bytes_per_token(model)


def one_role(folder: Path, role: str) -> tuple[Callable[[Tensor], Tensor], float]:
    """Only these matrices are rounded, as by --fast. The bytes are those that 8 bits would add to a token."""
    model, count = exaone_ernie.from_pretrained(folder), 0
    for name, module in model.named_modules():
        if role_of(f"{name}.weight") == role:
            module.weight = torch.nn.Parameter(rounded(module.weight, 4, 32).dense(model.dtype))
            count += module.weight.numel()
    return lambda ids: model(ids[None], use_cache=False).logits[0], count * (8.125 - 4.5) / 8


def peer(path: Path) -> tuple[Callable[[Tensor], Tensor], float]:
    llama = Llama(path, 1024)
    return lambda ids: llama.logits(ids.tolist()), sum(int(t.n_bytes) for t in gguf.GGUFReader(path).tensors)


def importance(folder: Path, tokenizer: Any) -> dict[str, np.ndarray]:
    """llama.cpp's importance matrix, from the very text on which we calibrate."""
    model, squares = exaone_ernie.from_pretrained(folder), {}
    text = own_text(model, tokenizer)

    def note(name: str, _: Any, inputs: tuple[Tensor]) -> None:
        squares[name] = inputs[0].float().square().mean((0, 1)).numpy()

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(partial(note, f"{name}.weight"))
    positions = torch.cat([torch.arange(len(document)) for document in text])
    model.model(torch.cat(text)[None], position_ids=positions[None], use_cache=False)
    return squares


def compare(results: Results, work: Path, size: str, skipped: list[str]) -> None:
    folder = trained(work, size)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    if not (reference := Path(f"{folder}.reference.pt")).exists():
        passages, (exact, _) = texts(exaone_ernie.from_pretrained(folder), tokenizer), ours(folder, dtype=torch.float32)
        torch.save(
            {kind: (list(map(tuple, text)), predictions(exact, text)) for kind, text in passages.items()}, reference
        )

    def report(label: str, logits_of: Callable[[Tensor], Tensor], size_in_bytes: float, **figures: float) -> None:
        for kind, (passages, exact) in torch.load(reference, mmap=True).items():
            pairs = zip(exact, predictions(logits_of, passages))
            divergences = torch.cat([(wanted.exp() * (wanted - got)).sum(-1) for wanted, got in pairs])
            figures |= {f"KL, {kind}": float(divergences.mean()), f"tokens, {kind}": len(divergences)}
        results.add(f"{size}: {label}", {"MB a token": size_in_bytes / 1e6} | figures)

    for label, options in {"4 bits": {}, "4 bits, fast": {"fast": True}, "8 bits": {}}.items():
        if label not in skipped:
            packed, start = Path(f"{folder}-{label}"), time.perf_counter()
            timing = {}
            if not packed.exists():
                quantize(folder, packed, int(label[0]), **options)
                timing["seconds"] = time.perf_counter() - start
            report(label, *ours(packed), **timing)
    for role in () if "roles" in skipped else ("head", "qkv", "output", "gate_up", "down"):
        report(f"only {role}", *one_role(folder, role))
    for kind in PEERS[size]:
        if "llama.cpp" not in skipped:
            report(kind, *peer(gguf_for(folder, kind)))
        if "imatrix" not in skipped:
            report(f"{kind}, imatrix", *peer(gguf_for(folder, kind, importance(folder, tokenizer))))


@torch.no_grad()
def main() -> None:
    options = parser(__doc__, "quality")
    options.add_argument("--sizes", nargs="+", default=list(PEERS))
    options.add_argument("--skip", nargs="+", default=[], help="such as '8 bits', roles or imatrix")
    arguments = options.parse_args()
    results = Results(arguments.out)
    for size in arguments.sizes:
        compare(results, arguments.work, size, arguments.skip)


if __name__ == "__main__":
    main()
