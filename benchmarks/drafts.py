"""What drafts gain on trained weights, beside llama.cpp, and what they cost where they cannot gain.

The weights are SmolLM2's, rewritten as ERNIE 4.5. Figures are tokens a second in bfloat16. Needs the `peers` extra.
"""

import tomllib
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import harmonic_mean, mean, median
from typing import Any
from unittest import mock

import torch
from transformers import AutoTokenizer

import exaone_ernie
from common import SHAPES, Results, checkpoint, parser
from exaone_ernie.bench import random_prompt
from exaone_ernie.hub_upload.stand_in import write_stand_in
from exaone_ernie.measure import Clock, interleaved, time_generate
from exaone_ernie.modeling.generation import rough_drafter
from exaone_ernie.modeling.private import CACHE
from llama_peer import Llama, llama_for

PROMPTS = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text(encoding="utf-8"))
LONG_PROMPT = Path(__file__).parents[1].joinpath("LICENSE").read_text(encoding="utf-8") + "Explain this to a child."
WARM_UP = "Explain why the sky is blue."
TEMPERATURES = {"greedy": 0.0, "sampled": 0.7}
# Without drafts the speed does not depend on the text, so a shorter stretch tells it.
NEW_TOKENS, PLAIN_TOKENS = 48, 11


def trained(work: Path, size: str) -> Path:
    folder = work / f"SmolLM2-{size}"
    return folder if folder.exists() else write_stand_in(folder, size, is_dense=True)


def chat(tokenizer: Any, prompt: str) -> torch.Tensor:
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def generate_until_the_copy_drafts(model: Any, tokenizer: Any) -> None:
    for _ in range(30):
        time_generate(model, chat(tokenizer, WARM_UP), NEW_TOKENS, drafts=True)
        if model.last_backend.drafter == rough_drafter.RoughDrafter.name:
            return
    raise RuntimeError("the 4-bit copy was not made; is memory short?")


def our_answer(model: Any, ids: torch.Tensor, cache: Any, temperature: float, drafts: bool) -> tuple[list[int], float]:
    model.model.engine.drafts, clock = drafts, Clock()
    options = {"do_sample": True, "temperature": temperature, "top_k": 50} if temperature else {"do_sample": False}
    options |= {"max_new_tokens": NEW_TOKENS if drafts else PLAIN_TOKENS, CACHE: cache}
    torch.manual_seed(0)
    answer = model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)[0, ids.shape[1] :]
    cache.crop(ids.shape[1] - 1)
    return answer.tolist(), (len(answer) - 1) / (clock.times[-1] - clock.times[1])


def contest(model: Any, llama: Llama, flash: int, ids: torch.Tensor, lookup: int) -> dict[str, dict[str, float]]:
    """All contenders on one prompt, one after the other."""
    cache, prompt, figures = model(ids[:, :-1], logits_to_keep=1)[CACHE], ids[0].tolist(), {}
    llama.read_prompt(flash, prompt)
    for mode, temperature in TEMPERATURES.items():
        start, plain = our_answer(model, ids, cache, temperature, drafts=False)
        answer, drafted = our_answer(model, ids, cache, temperature, drafts=True)
        if answer[: len(start)] != start:
            raise RuntimeError("drafts changed the answer")
        figures[mode] = {
            "ours": drafted,
            "ours, no drafts": plain,
            "llama.cpp": llama.answer(flash, prompt, PLAIN_TOKENS, temperature, 0)[1],
            "llama.cpp, n-grams": llama.answer(flash, prompt, len(answer), temperature, lookup)[1],
            "tokens a pass": model.last_backend.tokens_per_pass,
        }
    return figures


def summary(rows: list[dict[str, float]]) -> dict[str, float]:
    speeds = {name: harmonic_mean(row[name] for row in rows) for name in rows[0]}
    return speeds | {"tokens a pass": mean(row["tokens a pass"] for row in rows)}


def gains(results: Results, work: Path, size: str) -> None:
    folder = trained(work, size)
    model, llama = exaone_ernie.from_pretrained(folder, backend="numba"), llama_for(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    generate_until_the_copy_drafts(model, tokenizer)
    by_flash = interleaved({flash: partial(llama.generate, flash, [1, 2], 9) for flash in (0, 1)}, 3)
    flash, rows = max(by_flash, key=lambda key: by_flash[key].decode), defaultdict(list)
    for kind, prompts in PROMPTS.items():
        for prompt in prompts:
            # The binding's advice for a CPU is 2 drafts. Its default of 10 suits copying.
            lookup = 10 if kind == "copying" else 2
            for mode, figures in contest(model, llama, flash, chat(tokenizer, prompt), lookup).items():
                rows[f"{mode}, {kind}"].append(figures)
                rows[mode] += [figures] * (kind != "copying")
    llama.close()
    for case in sorted(rows):
        results.add(f"{size}: {case}", summary(rows[case]))


def on_and_off(model: Any, ids: torch.Tensor, count: int, rounds: int, **options: Any) -> dict[str, float]:
    """Speeds with drafts over those without, pair by pair: the machine's drift is larger than the difference."""

    def pair() -> tuple[float, float]:
        off, on = (time_generate(model, ids, count, drafts=drafts, **options) for drafts in (False, True))
        return on.prefill / off.prefill, on.decode / off.decode

    pair()
    return dict(zip(("first token", "decode"), map(median, zip(*(pair() for _ in range(rounds))))))


def worst_cases(results: Results, work: Path, rounds: int) -> None:
    unpredictable = {"do_sample": True, "top_k": 0, "temperature": 2.0}
    for title in ("ERNIE 0.3B", "ERNIE 21B, 4 layers"):
        model = exaone_ernie.from_pretrained(checkpoint(work, *SHAPES[title]), backend="numba")
        ids = random_prompt(model, 1, 16)
        time_generate(model, ids, 150, drafts=True, **unpredictable)
        results.add(f"worst: random {title}", on_and_off(model, ids, 33, 2 * rounds + 1, **unpredictable))
    folder = trained(work, "360M")
    model, tokenizer = exaone_ernie.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = chat(tokenizer, PROMPTS["chat"][0])
    with mock.patch.object(rough_drafter, "SECONDS_TO_REPAY", float("inf")):
        results.add("worst: 8 tokens, without the copy", on_and_off(model, ids, 8, 4 * rounds + 1, **unpredictable))
    results.add("worst: batch 8", on_and_off(model, ids[:, -6:].repeat(8, 1), 12, 2 * rounds + 1))
    generate_until_the_copy_drafts(model, tokenizer)
    results.add("worst: 8 tokens, with the copy", on_and_off(model, ids, 8, 2 * rounds + 1))
    ids = chat(tokenizer, LONG_PROMPT)
    results.add(f"worst: after {ids.shape[1]} tokens", on_and_off(model, ids, NEW_TOKENS, rounds))


@torch.no_grad()
def main() -> None:
    options = parser(__doc__, "drafts")
    options.add_argument("--parts", nargs="+", default=["360M", "1.7B", "worst"])
    arguments = options.parse_args()
    results = Results(arguments.out)
    for part in arguments.parts:
        if part == "worst":
            worst_cases(results, arguments.work, arguments.rounds)
        else:
            gains(results, arguments.work, part)


if __name__ == "__main__":
    main()
