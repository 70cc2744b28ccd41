"""The whole ERNIE 21B-A3B, with random weights, on one machine: experts on demand, quantising, and 4 bits.

Linux only. Needs 60 GB of disk. Each part runs in a new process, with the checkpoint out of the page cache.
"""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

import exaone_ernie
from common import CPU, Results, checkpoint, parser
from exaone_ernie import measure
from exaone_ernie.bench import random_prompt
from exaone_ernie.hub_upload.quantize import quantize
from workloads import drafting

NAME, PROMPT, WARM_UP, TOKENS, BLOCK = "ERNIE-4.5-21B-A3B-PT", 16, 24, 48, 8 << 20


def evict(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_bandwidth(folder: Path) -> float:
    """Bytes a second of large direct reads, several in flight."""

    def read(path: Path) -> int:
        buffer, file = mmap.mmap(-1, BLOCK), os.open(path, os.O_RDONLY | os.O_DIRECT)
        size = sum(os.preadv(file, [buffer], offset) for offset in range(0, 64 * BLOCK, BLOCK))
        os.close(file)
        return size

    start = time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        size = sum(pool.map(read, sorted(folder.glob("*.safetensors"))[:8]))
    return size / (time.perf_counter() - start)


def unreclaimable() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("RssAnon", "RssShmem", "VmPTE")))


class Watch:
    """A streamer that notes, at each token, the time, the bytes read from disk and the memory held."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int, int]] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.marks.append((time.time(), psutil.Process().io_counters().read_bytes, unreclaimable()))

    def end(self) -> None:
        pass


def generate(folder: Path, started: float) -> dict[str, Any]:
    model, watch = exaone_ernie.from_pretrained(folder, backend="numba"), Watch()
    # Sampled at a high temperature: random weights would otherwise repeat a token, and with it a few experts.
    measure.time_generate(
        model, random_prompt(model, 1, PROMPT), WARM_UP + TOKENS, watch, do_sample=True, top_k=0, temperature=5.0
    )
    (start, read, _), (end, total_read, _) = watch.marks[WARM_UP], watch.marks[-1]
    return {
        "on demand": model.model.layers[1].mlp.experts.on_demand,
        "seconds to the first token": watch.marks[1][0] - started,
        "tokens a second": TOKENS / (end - start),
        "GB used a token": measure.bytes_per_token(model) / 1e9,
        "GB from disk a token": (total_read - read) / TOKENS / 1e9,
        "unreclaimable GB": max(mark[2] for mark in watch.marks) / 1e9,
        "resident GB": measure.peak_memory(CPU) / 1e9,
    }


def draft(folder: Path) -> dict[str, float]:
    return drafting(exaone_ernie.from_pretrained(folder, backend="numba"), 3)


def pack(source: Path, out: Path) -> dict[str, float]:
    seconds = measure.seconds(lambda: quantize(source, out, 4, fast=True))
    return {"seconds": seconds, "resident GB": measure.peak_memory(CPU) / 1e9}


def memory_bandwidth() -> float:
    return measure.interleaved({"memory": measure.bandwidth_probe(CPU)}, 5)["memory"] / 1e9


def main() -> None:
    arguments = parser(__doc__, "large_moe").parse_args()
    results, source = Results(arguments.out), checkpoint(arguments.work, NAME)
    packed = source.with_name(f"{NAME}-4bit")
    evict(source)
    disk, memory = disk_bandwidth(source) / 1e9, memory_bandwidth()
    figures = measure.in_new_process(generate, source, time.time())
    floor = figures["GB from disk a token"] / disk + figures["GB used a token"] / memory
    limits = {"disk GB/s": disk, "memory GB/s": memory, "times the floor": 1 / figures["tokens a second"] / floor}
    results.add("bfloat16", figures | limits | {"machine GB": psutil.virtual_memory().total / 1e9})
    if not packed.exists():
        results.add("quantising", measure.in_new_process(pack, source, packed))
    evict(source), evict(packed)
    results.add("4-bit", measure.in_new_process(generate, packed, time.time()) | {"memory GB/s": memory_bandwidth()})
    results.add("4-bit, drafting", measure.in_new_process(draft, packed))


if __name__ == "__main__":
    main()
