"""How much fits on this machine."""

from pathlib import Path

import torch

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# Left free for the cache and the activations.
HEADROOM = 0.2
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


def available_memory() -> float:
    try:
        import psutil
    except ImportError:  # it comes with accelerate
        return float("inf")
    return min(psutil.virtual_memory().available, _room_in_container())


def _room_in_container() -> float:
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    if limit == "max":
        return float("inf")
    usage = dict(map(str.split, CONTAINER_LIMIT.with_name("memory.stat").read_text().splitlines()))
    return int(limit) - int(usage["anon"])  # cached files make way


def surely_fits(nbytes: int) -> bool:
    return available_memory() < float("inf") and fits_in_memory(nbytes)


def fits_in_memory(nbytes: int) -> bool:
    return nbytes <= (1 - HEADROOM) * available_memory()
