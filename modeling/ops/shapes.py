"""Shape checks that both kernel backends make before they touch raw memory."""

import torch
from torch import Tensor

from .weights import Destination, Matrix, NormWeights, Rotation


def expect(
    tensor: Tensor | None, shape: tuple[int, ...], like: Tensor, dtype: torch.dtype | None = None
) -> None:
    if tensor is None:
        return
    dtype = dtype or like.dtype
    if (tensor.shape, tensor.dtype, tensor.device) != (
        shape,
        dtype,
        like.device,
    ) or not tensor.is_contiguous():
        raise ValueError(
            f"a kernel needs contiguous {dtype} of shape {tuple(shape)} on {like.device}, "
            f"not {tensor.dtype} "
            f"of shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"
        )


def check_rows(x: Tensor) -> None:
    expect(x, (len(x), x.shape[-1]), x)


def check_norm(residual: Tensor, delta: Tensor | None, norm: NormWeights) -> None:
    expect(norm.weight, residual.shape[1:], norm.weight)
    expect(residual, (len(residual), len(norm.weight)), norm.weight, torch.float32)
    expect(delta, residual.shape, norm.weight)


def check_swiglu(x: Tensor, gate: Matrix, up: Matrix) -> None:
    check_rows(x)
    gate.check(x)
    up.check(x)
    if gate.rows != up.rows:
        raise ValueError(
            f"the gate projection has {gate.rows} rows but the up projection {up.rows}"
        )


def check_rotation(q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, to: Destination) -> None:
    tokens, _, size = q.shape
    expect(rotation.angles, (tokens, 2, size // 2), q, torch.float32)
    expect(to.slots, (tokens,), q, torch.int32)
    for norm in rotation.norms or ():
        expect(norm.weight, (size,), q)
    fits = size % 2 == 0 and k.shape == v.shape == (tokens, *to.keys.shape[1:])
    fits = fits and (to.keys.shape, to.keys.stride()) == (to.values.shape, to.values.stride())
    for tensor in (q, k, v):
        fits = fits and (tensor.shape[1] == 1 or tensor.stride(1) == size)
    for tensor in (q, k, v, to.keys, to.values):
        fits = fits and (tensor.dtype, tensor.device) == (q.dtype, q.device)
        fits = fits and (tensor.shape[2], tensor.stride(2)) == (size, 1)
    if not fits:
        raise ValueError(
            f"{k.dtype} keys {tuple(k.shape)} do not fit a "
            f"{to.keys.dtype} cache {tuple(to.keys.shape)}"
        )
