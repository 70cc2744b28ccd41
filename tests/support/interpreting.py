"""Mends two faults of Triton's interpreter, which holds bfloat16 as integers, and makes it quicker."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def mend_bfloat16(monkeypatch):
    """As it comes, it cuts off where a GPU rounds to nearest, and its `dot` multiplies the integers."""
    cast, dot, binary = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot, InterpreterBuilder.binary_op

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(builder, handle, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(builder, widened(handle), dtype)
        rounded = torch.tensor(widened(handle).data).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def widening_dot(builder, left, right, *rest):
        return dot(builder, widened(left), widened(right), *rest)

    def checked_binary(builder, left, right, op):
        assert left.dtype.scalar != tl.bfloat16, "a kernel must widen bfloat16 before it computes"
        return binary(builder, left, right, op)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", widening_dot)
    monkeypatch.setattr(InterpreterBuilder, "binary_op", checked_binary)


def patch_once_a_launch(monkeypatch):
    """It patches Triton's language anew at every call of a helper. Once a launch for each module is enough."""
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
