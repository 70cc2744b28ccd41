"""The CPU's counterpart of a CUDA graph: a step's calls and the memory they use, kept to be run
again."""

import ctypes
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from math import prod

import torch
from llvmlite import ir
from numba import types
from numba.core.ccallback import CFunc
from torch import Tensor

from .launch import Launch, native, parallel_for
from .simd import I32, I64, Builder, Kinds, primitive

# The allocator reuses blocks up to this size by itself. Larger ones come back as fresh pages.
SMALL_BYTES = 64 << 10


@primitive(lambda *_: types.void)
def _launch(b: Builder, kinds: Kinds, launcher: ir.Value, table: ir.Value, row: ir.Value) -> None:
    fields = b.at(b.inttoptr(table, I64.as_pointer()), b.mul(row, I64(4)))
    function = b.inttoptr(launcher, ir.FunctionType(I32, [I64] * 5).as_pointer())
    b.call(function, [I64(0), *(b.load(b.at(fields, i)) for i in range(4))])


def _launch_all(launcher: int, table: int, rows: int) -> None:
    for row in range(rows):
        _launch(launcher, table, row)


@cache
def _native_loop() -> CFunc:
    return native(_launch_all, types.void(types.int64, types.int64, types.int64))


def _address(target: object) -> int:
    return ctypes.cast(target, ctypes.c_void_p).value  # type: ignore[arg-type, return-value]


class Launches:
    """Many in one call, which spares the interpreter and leaves it to other threads."""

    def __init__(self) -> None:
        self.loop, self.launcher = _native_loop().ctypes, _address(parallel_for)
        self.table = array("q")
        self.arguments: list[bytes] = []  # the table holds only their addresses

    def add(self, launch: Launch) -> None:
        self.table.extend([launch.tasks, launch.grain, launch.function, _address(launch.arguments)])
        self.arguments.append(launch.arguments)

    def __call__(self) -> None:
        self.loop(self.launcher, self.table.buffer_info()[0], len(self.arguments))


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
        if not (self.calls and isinstance(last := self.calls[-1], Launches)):
            self.calls.append(last := Launches())
        last.add(launch)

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
