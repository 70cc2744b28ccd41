"""Runs every `gpu` test and the GPU benchmark within a time limit, and writes the figures to a file.

Weights are random and drawn on the device. The parts run in order of importance, each in its own process. Stock at
its best takes a minute or more to compile for each case, so those that the limit cuts off are recorded as such.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from common import RESULTS, Results
from exaone_ernie import measure
from exaone_ernie.bench import random_prompt
from exaone_ernie.subjects import load_subject, stock_twin

SHAPES = ("ERNIE-4.5-0.3B-PT", "EXAONE-4.0-1.2B", "ERNIE-4.5-21B-A3B-PT", "EXAONE-4.0-32B")
BATCHES = (1, 8, 32)


def report(case: str, figures: Any) -> None:
    print(json.dumps({case: figures}), flush=True)


def first_call(model: Any, options: argparse.Namespace) -> None:
    ids = random_prompt(model, 1, options.prompt)
    report("first call, seconds", measure.seconds(lambda: measure.time_generate(model, ids, 3), model.device))


def ours(model: Any, options: argparse.Namespace) -> None:
    first_call(model, options)
    report("backend", model.last_backend)
    report(
        "ceiling",
        measure.interleaved({0: measure.bandwidth_probe(model.device)}, 3)[0] / measure.bytes_per_token(model),
    )
    ids, pair = random_prompt(model, 1, 8 * options.prompt), {"ours": model, "stock": stock_twin(model)}
    speeds = measure.interleaved({name: partial(measure.time_generate, m, ids, 1) for name, m in pair.items()}, 3)
    report("long prefill", {name: speed.prefill for name, speed in speeds.items()})
    for batch in BATCHES:
        ids = random_prompt(model, batch, options.prompt)
        speeds = measure.interleaved({0: partial(measure.time_generate, model, ids, options.new_tokens)}, 1)
        report(f"decode, batch {batch}", speeds[0].decode)


def stock(model: Any, options: argparse.Namespace) -> None:
    """On CUDA, a static cache makes generate() compile the step."""
    for batch in BATCHES:
        for experts in ("batched_mm", "grouped_mm") if hasattr(model.config, "moe_k") else (None,):
            twin, ids = stock_twin(model, experts_implementation=experts), random_prompt(model, batch, options.prompt)
            trial = partial(measure.time_generate, twin, ids, options.new_tokens, cache_implementation="static")
            try:
                report(f"decode, batch {batch}, {experts or 'dense'}", measure.interleaved({0: trial}, 1)[0].decode)
            except torch.OutOfMemoryError:
                report(f"decode, batch {batch}, {experts or 'dense'}", "out of memory")
            torch.compiler.reset()


PARTS = {"ours": ours, "cached": first_call, "stock": stock}


def run(command: list[str], seconds: float, **environment: str) -> tuple[list[str], str]:
    """The lines that the command printed within the time, and how it ended."""
    if seconds < 5:
        return [], "not started: out of time"
    try:
        done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, timeout=seconds)
    except subprocess.TimeoutExpired as late:
        return (late.stdout or b"").decode().splitlines(), "cut off: out of time"
    return done.stdout.decode().splitlines(), "failed" if done.returncode else "done"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "gpu.json")
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        part, shape = options.part
        PARTS[part](load_subject(shape, options.layers, torch.bfloat16, options.device), options)
        return 0

    deadline, results = time.monotonic() + 60 * options.minutes, Results(options.out, options.device)
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", "auto", "--maxprocesses=8", "--tb=short"]
    lines, ending = run([*tests, str(Path(__file__).parents[1] / "tests")], 20 * options.minutes)
    results.add("tests", {"ending": ending, "output": lines[-60:]})
    endings = [ending]
    with tempfile.TemporaryDirectory() as kernels:
        for part in PARTS:
            for shape in options.shapes:
                command = [sys.executable, __file__, *sys.argv[1:], "--part", part, shape]
                lines, ending = run(command, deadline - time.monotonic(), TRITON_CACHE_DIR=str(Path(kernels, shape)))
                figures = [json.loads(line) for line in lines if line.startswith("{")]
                results.add(
                    f"{shape}: {part}", {k: v for line in figures for k, v in line.items()} | {"ending": ending}
                )
                endings.append(ending)
    return int("failed" in endings)


if __name__ == "__main__":
    sys.exit(main())
