"""Compiles Numba kernels for the arguments they meet, and runs them on torch's own threads.

Numba's thread pools would spin against torch's, ignore `torch.set_num_threads`, and variously abort
on concurrent calls or after a fork. `torch_parallel_for`, part of torch's stable C interface, has
none of these faults.
"""

import ctypes
import hashlib
import struct
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeAlias, cast

import torch
from numba import cfunc, njit, types
from numba.core.ccallback import CFunc
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature

LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(
    sys.platform, "libtorch_cpu.so"
)
parallel_for = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / LIBRARY)).torch_parallel_for
parallel_for.argtypes = [
    ctypes.c_int64,
    ctypes.c_int64,
    ctypes.c_int64,
    ctypes.c_void_p,
    ctypes.c_char_p,
]

Pointer: TypeAlias = types.CPointer
# Numba has no 16-bit floats, so the integer type of a pointer says which one it points to.
BFLOAT16, FLOAT16 = types.uint16, types.int16
POINTERS: dict[object, types.Type] = {
    torch.bfloat16: types.CPointer(BFLOAT16),
    torch.float16: types.CPointer(FLOAT16),
    torch.float32: types.CPointer(types.float32),
    torch.int32: types.CPointer(types.int32),
    torch.int64: types.CPointer(types.int64),
}
# Sums may be reordered, but infinities and NaNs keep their meaning: float16 overflow must stay
# visible.
OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
helper: Callable[[Callable[..., object]], Dispatcher] = njit(
    no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS
)


class Constant(int):
    """An argument that is compiled into the kernel."""


def _compiled_for(argument: torch.Tensor | float) -> object:
    if isinstance(argument, torch.Tensor):
        return argument.dtype
    return argument if type(argument) is Constant else type(argument)


@cache
def _digest_of(folder: Path) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("[!.]*.py")))
    return hashlib.sha256(sources).hexdigest()[:8]


def native(body: Callable[..., None], signature: Signature) -> CFunc:
    try:
        return cfunc(signature, cache=True, **OPTIONS)(body)
    except (RuntimeError, OSError):  # nowhere to write the cache
        return cfunc(signature, **OPTIONS)(body)


class Launch(NamedTuple):
    """Shares a kernel's tasks among the threads, `grain` or more to each."""

    tasks: int
    grain: int
    function: int
    arguments: bytes

    def __call__(self) -> None:
        parallel_for(0, *self)


class Kernel:
    """Wraps `body(begin, end, arguments)`, which does tasks `begin` to `end` and unpacks
    `arguments[0]`."""

    def __init__(self, body: Callable[[int, int, Pointer], None]) -> None:
        # Numba caches by name, and would miss a change in a file that the kernel imports from.
        digest = _digest_of(Path(body.__code__.co_filename).parent)
        body.__qualname__ = f"{body.__name__}_{digest}"
        self.body = body
        self.compiled: dict[tuple[object, ...], tuple[CFunc, struct.Struct]] = {}
        self.lock = threading.Lock()

    def bind(self, tasks: int, grain: int, *arguments: torch.Tensor | float) -> Launch:
        """It keeps no tensor alive."""
        key = tuple(map(_compiled_for, arguments))
        if key not in self.compiled:
            self._compile(key)
        function, layout = self.compiled[key]
        packed = layout.pack(
            *[a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments]
        )
        return Launch(tasks, grain, cast(int, function.address), packed)

    def _compile(self, key: tuple[object, ...]) -> None:
        known = POINTERS | {int: types.int64, bool: types.int64, float: types.float64}
        fields = [
            types.literal(int(kind)) if isinstance(kind, Constant) else known[kind] for kind in key
        ]
        signature = types.void(types.int64, types.int64, types.CPointer(types.Tuple(fields)))
        with self.lock:
            if key not in self.compiled:
                layout = struct.Struct("".join("d" if kind is float else "q" for kind in key))
                self.compiled[key] = native(self.body, signature), layout
