"""Runs a recorded step's launches one after another, on threads that are woken only once.

As soon as two Python threads have used torch, OpenMP puts its threads to sleep after every launch.
That would cost a sixth of the speed wherever `generate()` runs in the background.
"""

import ctypes
import sys
from functools import cached_property

import torch
from llvmlite import ir
from numba import types

from .launch import Kernel, Launch, Pointer
from .simd import I32, I64, Builder, Kinds, at, increment, primitive

# A row of the table.
TASKS, SHARE, FUNCTION, ARGUMENTS = range(4)
LAUNCH = 4
YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


@primitive(lambda *_: types.void)
def _run_tasks(b: Builder, kinds: Kinds, address: ir.Value, *arguments: ir.Value) -> None:
    b.call(b.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer()), arguments)


@primitive(lambda counter: types.int64)
def _current(b: Builder, kinds: Kinds, counter: ir.Value) -> ir.Value:
    return b.load_atomic(counter, "acquire", 8)


@primitive(lambda: types.void)
def _yield_core(b: Builder, kinds: Kinds) -> None:
    b.intrinsic(YIELD, I32)


@Kernel
def relay(begin: int, end: int, arguments: Pointer) -> None:
    """A thread waits only for shares that others are working on, so any number of them finish."""
    table, count, counters = arguments[0]
    for index in range(count):
        launch = at(table, index * LAUNCH)
        taken, done = at(counters, 2 * index), at(counters, 2 * index + 1)
        tasks, share = launch[TASKS], launch[SHARE]
        while True:
            first = increment(taken) * share
            if first >= tasks:
                break
            _run_tasks(launch[FUNCTION], first, min(first + share, tasks), launch[ARGUMENTS])
            increment(done)
        while _current(done) * share < tasks:
            _yield_core()


class Relay:
    """Many launches in one call, which also leaves the interpreter to other threads."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []  # the table holds only their arguments' addresses
        self.workers = torch.get_num_threads()

    def _row(self, launch: Launch) -> list[int]:
        share = max(-(-launch.tasks // self.workers), launch.grain)
        arguments = ctypes.cast(ctypes.c_char_p(launch.arguments), ctypes.c_void_p).value
        assert arguments is not None
        return [launch.tasks, share, launch.function, arguments]

    @cached_property
    def table(self) -> torch.Tensor:
        return torch.tensor(list(map(self._row, self.launches)), dtype=torch.int64, device="cpu")

    def __call__(self) -> None:
        counters = self.table.new_zeros(len(self.launches), 2)
        relay.bind(self.workers, 1, self.table, len(self.launches), counters)()
