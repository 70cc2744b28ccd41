"""The CPU's counterpart of a CUDA graph: a step's calls and the memory they use, kept to be run
again."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from math import prod

import torch
from torch import Tensor

from .launch import Launch
from .relay import Relay

# The allocator reuses blocks up to this size by itself. Larger ones come back as fresh pages.
SMALL_BYTES = 64 << 10


class Recorder:
    def __init__(self, recording: bool) -> None:
        self.recording = recording
        self.calls: list[Callable[[], object]] = []
        self.constants: list[object] = []
        self.free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def run(self, call: Callable[[], object]) -> None:
        if self.recording:
            self.calls.append(call)
        else:
            call()

    def launch(self, launch: Launch) -> None:
        if not self.recording:
            return launch()
        if not (self.calls and isinstance(last := self.calls[-1], Relay)):
            self.calls.append(last := Relay())
        last.launches.append(launch)

    def replay(self) -> None:
        for call in self.calls:
            call()

    def constant(self, numbers: list[int]) -> Tensor:
        table = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        self.keep(table)
        return table

    def keep(self, tables: object) -> None:
        """Calls hold only addresses."""
        if self.recording:
            self.constants.append(tables)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Memory that returns to this recorder when the tensor dies, so every layer reuses the same
        warm buffers."""
        size = prod(shape) * dtype.itemsize
        if size <= SMALL_BYTES and not self.recording:
            return torch.empty(shape, dtype=dtype, device="cpu")
        free = self.free[size]
        memory = free.pop() if free else torch.empty(size, dtype=torch.uint8, device="cpu")
        loan = memory.numpy()
        weakref.finalize(loan, free.append, memory).atexit = False
        return torch.from_numpy(loan).view(dtype).view(shape)
