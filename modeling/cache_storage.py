"""The memory behind a KV cache."""

import threading
from typing import Any

import torch
from torch import Tensor

SMALLEST_BUCKET = 256


def bucket(slots: int, rows: int = 1) -> int:
    """A capacity with room to spare: at least half a step, where a step is about an eighth of the size."""
    smallest = SMALLEST_BUCKET // max(rows // 32, 1)  # in a very wide batch, the spare room would dwarf the keys
    step = max(smallest, 1 << max(slots.bit_length() - 4, 0))
    return -(-(slots + step // 2) // step) * step


class Storage:
    """For each layer, keys and values [rows * capacity, heads, size]. Layers with the same window share a capacity."""

    def __init__(self, rows: int, capacities: dict[int | None, int], stream: int = 0) -> None:
        self.rows, self.capacities, self.stream = rows, capacities, stream
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy made in inference mode must be writable outside it too."""
        self.__dict__.update(state)
        with torch.inference_mode(False):
            self.layers = {
                i: (k.clone(), v.clone()) if k.is_inference() else (k, v) for i, (k, v) in self.layers.items()
            }

    def buffers(self, layer: int, window: int | None, like: Tensor, heads: int, size: int) -> tuple[Tensor, Tensor]:
        """Allocated at first use, which is when a layer's device, dtype and share of the heads are known."""
        if layer not in self.layers:
            slots = self.rows * self.capacities[window]
            with torch.inference_mode(False):  # the cache may outlive the caller's mode
                if like.is_cuda:
                    keys, values = (like.new_zeros(slots, heads, size) for _ in "kv")
                else:  # a CPU thread streams one head at a time
                    keys, values = (like.new_zeros(heads, slots, size).transpose(0, 1) for _ in "kv")
            self.layers[layer] = keys, values
        return self.layers[layer]

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self.layers.values())


class Spares:
    """Storage that no cache is using, kept within a budget because steps were recorded over its addresses."""

    MOST = 16

    def __init__(self, budget: int = 0, device: torch.device | None = None) -> None:
        self.budget, self.device = budget, device
        self.idle: list[Storage] = []
        self.lock = threading.RLock()  # a cache may be collected, and give its storage back, at any moment

    def __reduce__(self) -> tuple[Any, ...]:
        return Spares, ()

    def wants(self, storage: Storage) -> bool:
        return 0 < storage.nbytes <= self.budget

    def give(self, storage: Storage) -> None:
        with self.lock:
            if self.wants(storage):
                self.idle.append(storage)
            while len(self.idle) > self.MOST or sum(spare.nbytes for spare in self.idle) > self.budget:
                del self.idle[0]

    def take(self, rows: int, capacities: dict[int | None, int]) -> Storage:
        # A spare's last step may still be running, so only work queued behind it may have it.
        stream = torch.cuda.current_stream(self.device).cuda_stream if self.device and self.device.type == "cuda" else 0
        with self.lock:
            for storage in self.idle:
                if (storage.rows, storage.capacities, storage.stream) == (rows, capacities, stream):
                    self.idle.remove(storage)
                    return storage
        return Storage(rows, capacities, stream)

    def close(self) -> None:
        with self.lock:
            self.budget = 0
            self.idle.clear()
