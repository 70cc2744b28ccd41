"""The memory behind a KV cache."""

import threading

import torch
from torch import Tensor

SMALLEST_BUCKET = 256
Window = int | None  # how many keys a query sees, its own included; None for all


def bucket(slots: int, rows: int = 1) -> int:
    """A capacity with at least half a step to spare, where a step is about an eighth of it."""
    # In a very wide batch, the usual spare room would dwarf the keys.
    smallest = SMALLEST_BUCKET // max(rows // 32, 1)
    step = max(smallest, 1 << max(slots.bit_length() - 4, 0))
    return -(-(slots + step // 2) // step) * step


class Storage:
    """For each layer, keys and values [rows * capacity, heads, size].

    Layers with the same window share a capacity.
    """

    def __init__(self, rows: int, capacities: dict[Window, int], stream: int = 0) -> None:
        self.rows, self.capacities, self.stream = rows, capacities, stream
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def buffers(self, layer: int, window: Window, like: Tensor) -> tuple[Tensor, Tensor]:
        """Allocated at first use, when the layer's device, dtype and heads are known."""
        if layer not in self.layers:
            slots, (heads, size) = self.rows * self.capacities[window], like.shape[-2:]
            with torch.inference_mode(False):  # the cache may outlive the caller's mode
                if like.is_cuda:
                    keys, values = (like.new_zeros(slots, heads, size) for _ in "kv")
                else:  # a CPU thread streams one head at a time
                    keys, values = (
                        like.new_zeros(heads, slots, size).transpose(0, 1) for _ in "kv"
                    )
            self.layers[layer] = keys, values
        return self.layers[layer]

    def copy(self, layers: list[int] | None = None) -> "Storage":
        twin = Storage(self.rows, dict(self.capacities), self.stream)
        with torch.inference_mode(False):
            for layer, (keys, values) in list(self.layers.items()):
                if layers is None or layer in layers:
                    twin.layers[layer] = keys.clone(), values.clone()
        return twin

    @property
    def tensors(self) -> list[Tensor]:
        return [buffer for pair in self.layers.values() for buffer in pair]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.tensors)


class Move:
    """Keys on their way to other slots, a layer at a time, so that two whole caches never exist.

    Wherever Ctrl-C or a lack of memory stops it, `finish` can be called again.
    """

    def __init__(
        self,
        old: Storage,
        new: Storage,
        windows: list[Window],
        slots: dict[Window, tuple[Tensor, Tensor]],
        frees_old: bool,
    ) -> None:
        self.old, self.new, self.windows, self.slots = old, new, windows, slots
        self.frees_old = frees_old
        self.waiting = [layer for layer in old.layers if layer < len(windows)]
        self.lifted: dict[int, list[Tensor]] = {}

    def finish(self) -> None:
        while self.waiting:
            layer = self.waiting[-1]
            window = self.windows[layer]
            sources, targets = self.slots[window]
            if layer not in self.lifted:
                self.lifted = {layer: [t[sources.to(t.device)] for t in self.old.layers[layer]]}
            if self.frees_old:
                self.old.layers.pop(layer, None)
            lifted = self.lifted[layer]
            for buffer, content in zip(self.new.buffers(layer, window, lifted[0]), lifted):
                buffer[targets.to(buffer.device)] = content
            self.waiting.pop()


class Spares:
    """Storage that no cache is using, kept because steps were recorded over its addresses."""

    MOST = 16

    def __init__(self, budget: int = 0, device: torch.device | None = None) -> None:
        self.budget, self.device = budget, device
        self.idle: list[Storage] = []
        self.large: Storage | None = None  # it serves the very next cache, or goes
        # A cache may be collected, and give its storage back, at any moment.
        self.lock = threading.RLock()

    def wants(self, storage: Storage) -> bool:
        return 0 < storage.nbytes <= self.budget

    def give(self, storage: Storage, is_last: bool = False) -> None:
        """A cache's last storage may exceed the budget on a GPU that has as much again to spare."""
        with self.lock:
            if self.wants(storage):
                self.idle.append(storage)
            elif is_last and self.budget and 0 < storage.nbytes <= self._free_bytes():
                self.large = storage
            while len(self.idle) > self.MOST or sum(s.nbytes for s in self.idle) > self.budget:
                del self.idle[0]

    def _free_bytes(self) -> int:
        if self.device is None or self.device.type != "cuda":
            return 0
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def take(self, rows: int, capacities: dict[Window, int]) -> Storage:
        # A spare's last step may still be running, so only work queued behind it may have it.
        is_cuda = self.device is not None and self.device.type == "cuda"
        stream = torch.cuda.current_stream(self.device).cuda_stream if is_cuda else 0
        with self.lock:
            large, self.large = self.large, None
            # A large cache has usually grown, and the next may as well start with that room.
            is_alike = (
                large
                and (large.rows, large.stream) == (rows, stream)
                and large.capacities.keys() == capacities.keys()
            )
            if (
                large
                and is_alike
                and all(n <= large.capacities[w] <= 2 * n for w, n in capacities.items())
            ):
                return large
            for storage in self.idle:
                if (storage.rows, storage.capacities, storage.stream) == (rows, capacities, stream):
                    self.idle.remove(storage)
                    return storage
        return Storage(rows, capacities, stream)

    def close(self) -> None:
        with self.lock:
            self.budget, self.large = 0, None
            self.idle.clear()
