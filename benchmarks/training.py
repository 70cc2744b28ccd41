"""One training step beside stock's, on a CPU with random bfloat16 weights. Each peak comes from its own process."""

from functools import partial
from pathlib import Path
from typing import Any

import exaone_ernie
from common import CPU, SHAPES, Results, checkpoint, parser
from exaone_ernie.bench import random_prompt
from exaone_ernie.measure import in_new_process, interleaved, peak_memory, seconds
from exaone_ernie.subjects import stock_twin


def trainable(folder: Path, contender: str) -> Any:
    name, _, experts = contender.partition(", ")
    model = exaone_ernie.from_pretrained(folder)
    model = stock_twin(model, experts_implementation=experts or None) if name == "stock" else model
    model.tie_weights()
    model.gradient_checkpointing_enable()
    step(model.train(), 16)
    return model


def step(model: Any, tokens: int) -> float:
    ids = random_prompt(model, 1, tokens)
    time = seconds(lambda: model(ids, labels=ids, use_cache=False).loss.backward())
    model.zero_grad()
    return time


def peak(folder: Path, contender: str, tokens: int) -> float:
    step(trainable(folder, contender), tokens)
    return peak_memory(CPU) / 1e6


def main() -> None:
    arguments = parser(__doc__, "training").parse_args()
    results, rounds = Results(arguments.out), min(arguments.rounds, 3)
    dense = checkpoint(arguments.work, *SHAPES["ERNIE 0.3B"])
    peaks = {name: in_new_process(peak, dense, name, 4096) for name in ("ours", "stock")}
    results.add("ERNIE 0.3B, 4096 tokens: peak MB", peaks)
    trials = {name: partial(step, trainable(dense, name), 4096) for name in peaks}
    results.add("ERNIE 0.3B, 4096 tokens: seconds", interleaved(trials, rounds, warm_up=False))
    moe = checkpoint(arguments.work, "ERNIE-4.5-21B-A3B-PT", 2)
    contenders = "ours", "stock, grouped_mm", "stock, eager"
    trials = {name: partial(step, trainable(moe, name), 2560) for name in contenders}
    results.add("ERNIE 21B, 2 layers, 2560 tokens: seconds", interleaved(trials, rounds, warm_up=False))


if __name__ == "__main__":
    main()
