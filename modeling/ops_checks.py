"""Shape checks that both kernel backends make before they touch raw memory."""

import torch
from torch import Tensor

from .weights import ExpertBank, Heads, Norm, Routing


def expect(tensor: Tensor | None, shape: tuple[int, ...], like: Tensor, dtype: torch.dtype | None = None) -> None:
    if tensor is None:
        return
    dtype = dtype or like.dtype
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, like.device) or not tensor.is_contiguous():
        raise ValueError(
            f"a kernel needs contiguous {dtype} of shape {tuple(shape)} on {like.device}, not {tensor.dtype} "
            f"of shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"
        )


def check_rows(x: Tensor) -> None:
    expect(x, (len(x), x.shape[-1]), x)


def check_norm(residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
    expect(norm.weight, residual.shape[1:], norm.weight)
    expect(residual, (len(residual), len(norm.weight)), norm.weight, torch.float32)
    expect(delta, residual.shape, norm.weight)


def check_rotation(qkv: Tensor, heads: Heads, rotation: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    tokens = len(qkv)
    expect(qkv, (tokens, (heads.queries + 2 * heads.keys) * heads.size), qkv)
    expect(rotation, (tokens, 2, heads.size // 2), qkv, torch.float32)
    expect(slots, (tokens,), qkv, torch.int32)
    for norm in (heads.q_norm, heads.k_norm):
        expect(norm.weight if norm else None, (heads.size,), qkv)
    layouts = {(t.shape, t.stride(), t.dtype, t.device) for t in (keys, values)}
    wanted = (len(keys), heads.keys, heads.size), (*keys.stride()[:2], 1), qkv.dtype, qkv.device
    if layouts != {wanted} or heads.size % 2 or (heads.q_norm is None) != (heads.k_norm is None):
        raise ValueError(f"a {keys.dtype} cache of shape {tuple(keys.shape)} on {keys.device} does not fit this model")


def check_routing(x: Tensor, routing: Routing) -> None:
    check_rows(x)
    experts = len(routing.weight)
    expect(routing.weight, (experts, x.shape[1]), x, torch.float32)
    expect(routing.bias, (experts,), x, torch.float32)
    if not 0 < routing.top_k <= experts:
        raise ValueError(f"cannot choose {routing.top_k} of {experts} experts")


def check_experts(x: Tensor, chosen: Tensor, weights: Tensor, bank: ExpertBank, shared: Tensor | None) -> None:
    check_rows(x)
    gate, _, down = bank.experts[0]
    gate.check(x)
    expect(x, (len(x), down.rows), x)
    expect(chosen, (len(x), chosen.shape[-1]), x, torch.int64)
    expect(weights, chosen.shape, x, torch.float32)
    expect(shared, x.shape, x)
