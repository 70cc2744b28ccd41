"""How far quantising moves the trained stand-in's predictions: KL divergence from float32, on its own answers.

python benchmarks/quantization_quality.py [--alternatives]
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer

import exaone_ernie
from exaone_ernie.hub_upload.quantize import HEAD, quantize, role_of
from exaone_ernie.hub_upload.rounding import rounded
from exaone_ernie.hub_upload.stand_in import write_stand_in

Rule = Callable[[Tensor], Tensor]
ANSWER_TOKENS = 96
QUESTIONS = [
    "Why do ships made of steel float?",
    "Write a Python function that merges two sorted lists.",
    "Tell a short story about a lighthouse that runs out of oil.",
    "How do I bake bread without yeast?",
    "A train covers 180 km in two and a half hours. Work out its speed step by step.",
    "What changed in Europe after the printing press arrived?",
    "Draft a polite letter asking a landlord to repair the heating.",
    "Explain what a database index is and when it slows things down.",
    "Plan three days in Seoul for someone who likes museums.",
    "How does a vaccine train the immune system?",
    "Compare renting a home with buying one.",
    "Write a poem about the first frost.",
    "What should a beginner know about chess openings?",
    "Describe how rivers shape a valley.",
    "Write a shell script that finds the ten largest files in a folder.",
    "Why do central banks raise interest rates?",
]


def q4_0(weight: Tensor) -> Tensor:
    """Plain rounding: groups of 32, each with its largest weight over -8 as a float16 scale."""
    groups = weight.float().view(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    return ((groups / scales).nan_to_num().round().clamp(-8, 7) * scales.half()).view(weight.shape)


def searched(weight: Tensor, bits: int, group: int) -> Tensor:
    return rounded(weight, bits, group).dense(torch.float32)


NARROW, COARSE, WIDE = (partial(searched, bits=bits, group=group) for bits, group in ((4, 32), (4, 64), (8, 64)))
# The rule for most matrices, and the roles that have another.
BASELINES: dict[str, tuple[Rule, dict[str, Rule]]] = {
    "plain rounding": (q4_0, {}),
    "plain rounding, 8-bit head": (q4_0, {"head": WIDE}),
}
ALTERNATIVES: dict[str, tuple[Rule, dict[str, Rule]]] = {
    "4-bit head": (NARROW, {}),
    "groups of 64": (COARSE, {"head": WIDE}),
    "8-bit q, k and v": (NARROW, {"head": WIDE, "qkv": WIDE}),
    "8-bit attention output": (NARROW, {"head": WIDE, "output": WIDE}),
    "8-bit dense and shared down": (NARROW, {"head": WIDE, "down": WIDE, "shared_down": WIDE}),
}


def answers(model: Any, folder: Path) -> dict[str, Tensor]:
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    ids = model.generate(**prompts, do_sample=True, min_new_tokens=ANSWER_TOKENS, max_new_tokens=ANSWER_TOKENS)
    mask = torch.nn.functional.pad(prompts["attention_mask"], (0, ANSWER_TOKENS), value=1)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}


def predictions(model: Any, text: dict[str, Tensor]) -> Tensor:
    return model(**text, logits_to_keep=ANSWER_TOKENS, use_cache=False).logits.log_softmax(-1)


@torch.no_grad()
def main(scratch: Path, alternatives: bool) -> None:
    folder = write_stand_in(scratch / "stand-in")
    model = exaone_ernie.from_pretrained(folder, dtype=torch.float32)
    text = answers(model, folder)
    exact = predictions(model, text)

    def report(label: str, model: Any) -> None:
        got = predictions(model, text)
        by_answer = (exact.exp() * (exact - got)).sum(-1).mean(1)
        error, same = by_answer.std() / len(by_answer) ** 0.5, (got.argmax(-1) == exact.argmax(-1)).float().mean()
        print(f"{label:30} KL {by_answer.mean():.4f} +- {error:.4f}   same top token {same:.1%}", flush=True)

    for bits in (8, 4):
        packed = quantize(folder, scratch / f"{bits}-bit", bits)
        report(f"quantize --bits {bits}", exaone_ernie.from_pretrained(packed, dtype=torch.float32))

    weights = load_file(folder / "model.safetensors")
    weights[HEAD] = weights["model.embed_tokens.weight"]
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for label, (usual, special) in (BASELINES | ALTERNATIVES if alternatives else BASELINES).items():
        rules = {name: special.get(role, usual) for name in weights if (role := role_of(name))}
        model.load_state_dict(weights | {name: rule(weights[name]) for name, rule in rules.items()})
        report(label, model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alternatives", action="store_true", help="also measure other choices of what stays wide")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), options.alternatives)
