"""Ours, stock, llama.cpp and the machine's limits, taking turns, on three shapes with random weights.

Figures are tokens a second through plain generate(). Needs the `peers` extra, 30 GB of disk and 20 GB of memory.
"""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import exaone_ernie
from common import CPU, SHAPES, Results, checkpoint, parser
from exaone_ernie import measure
from exaone_ernie.bench import random_prompt
from exaone_ernie.modeling.private import CACHE
from exaone_ernie.subjects import stock_twin
from llama_peer import Llama, llama_for

SHORT, LONG = 16, 4096
TOP_P = {"do_sample": True, "top_p": 0.9, "top_k": 0}
bandwidth, gemm = measure.bandwidth_probe(CPU), measure.gemm_probe(CPU)


def compare(phase: str, trials: dict[str, Callable[[], Any]], rounds: int, warm_up: bool = True) -> dict[str, float]:
    """Trials named "peer: variant" count as that peer's best."""
    best: dict[str, float] = {}
    for name, result in measure.interleaved(trials, rounds, warm_up).items():
        peer = name.partition(":")[0]
        best[peer] = max(best.get(peer, 0), getattr(result, phase, result))
    return best


def contenders(ours: Any, llama: Llama | None, batch: int, prompt: int, new_tokens: int) -> dict[str, Any]:
    ids = random_prompt(ours, batch, prompt)
    trials = {"ours": partial(measure.time_generate, ours, ids, new_tokens)}
    for experts in ("grouped_mm", "eager") if hasattr(ours.config, "moe_k") else (None,):
        if twin := stock_twin(ours, experts_implementation=experts):
            trials[f"stock: {experts}"] = partial(measure.time_generate, twin, ids, min(new_tokens, 9))
    for flash in (0, 1) if llama else ():
        trials[f"llama.cpp: {flash}"] = partial(llama.generate, flash, ids[0].tolist(), new_tokens)
    return trials


def decode(results: Results, title: str, folder: Path, rounds: int) -> None:
    ours, llama = exaone_ernie.from_pretrained(folder, backend="numba"), llama_for(folder)
    short, long = random_prompt(ours, 1, SHORT), random_prompt(ours, 1, LONG + 1)
    with torch.no_grad():
        filled = ours(long[:, :-1], logits_to_keep=1)[CACHE]
    size = measure.bytes_per_token(ours)
    trials = contenders(ours, llama, 1, SHORT, 33) | {
        "limit": lambda: bandwidth() / size,
        "ours, top-p": partial(measure.time_generate, ours, short, 33, **TOP_P),
        **{f"llama.cpp, top-p: {f}": partial(llama.generate, f, short[0].tolist(), 33, TOP_P["top_p"]) for f in (0, 1)},
        "ours, batch 8": partial(measure.time_generate, ours, random_prompt(ours, 8, SHORT), 17),
        "ours, 4096 of context": lambda: measure.time_generate(ours, long, 17, **{CACHE: copy.deepcopy(filled)}),
    }
    results.add(f"{title}: decode", compare("decode", trials, 2 * rounds - 1))
    llama.close()


def prefill(results: Results, title: str, folder: Path, prompt: int, rounds: int) -> None:
    ours, llama = exaone_ernie.from_pretrained(folder, backend="numba"), llama_for(folder, length=max(prompt, 2048))
    operations = measure.operations_per_token(ours, prompt)
    trials = contenders(ours, llama, 1, prompt, 1) | {"float32 GEMM": lambda: gemm() / operations}
    is_short = prompt <= 256
    if not is_short:  # it gets no warm-up, and must not be timed compiling
        measure.time_generate(ours, random_prompt(ours, 1, 256), 1)
    figures = compare("prefill", trials, rounds if is_short else min(rounds, 2), warm_up=is_short)
    results.add(f"{title}: prefill {prompt}", figures)
    llama.close()


def quantised(results: Results, title: str, work: Path, rounds: int) -> None:
    for bits in (8, 4):
        ours = exaone_ernie.from_pretrained(checkpoint(work, *SHAPES[title], bits), backend="numba")
        llama, size = llama_for(checkpoint(work, *SHAPES[title]), bits), measure.bytes_per_token(ours)
        trials = contenders(ours, llama, 1, SHORT, 33) | {"limit": lambda size=size: bandwidth() / size}
        results.add(f"{title}: decode, {bits}-bit", compare("decode", trials, 2 * rounds - 1))
        results.add(f"{title}: prefill 256, {bits}-bit", compare("prefill", contenders(ours, llama, 1, 256, 1), rounds))
        llama.close()


def dtypes(results: Results, title: str, folder: Path, rounds: int) -> None:
    """A pass over so many tokens, in every dtype: a cliff between the vector and matrix paths would show here."""
    for dtype in ("bfloat16", "float16", "float32"):
        ours = exaone_ernie.from_pretrained(folder, dtype=dtype, backend="numba")
        for batch in (1, 4, 16, 64, 256):
            results.add(
                f"{title}: {dtype}, batch {batch}",
                compare("decode", contenders(ours, None, batch, 1, 3), min(rounds, 2)),
            )


def main() -> None:
    options = parser(__doc__, "cpu")
    options.add_argument("--parts", nargs="+", default=["decode", "prefill", "quantised", "dtypes"])
    options.add_argument("--prompts", nargs="+", type=int, default=[256, 2048], help="the lengths to prefill")
    options.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    arguments = options.parse_args()
    results = Results(arguments.out)
    for title in arguments.shapes:
        folder = checkpoint(arguments.work, *SHAPES[title])
        if "decode" in arguments.parts:
            decode(results, title, folder, arguments.rounds)
        for prompt in arguments.prompts if "prefill" in arguments.parts else ():
            prefill(results, title, folder, prompt, arguments.rounds)
        if "quantised" in arguments.parts:
            quantised(results, title, arguments.work, arguments.rounds)
        if "dtypes" in arguments.parts and title == "ERNIE 0.3B":
            dtypes(results, title, folder, arguments.rounds)


if __name__ == "__main__":
    main()
