"""Runs decoder layers on fused ops, straight from their weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .context import Context
from .ops import Ops, rotation_at
from .step import packed_attention
from .weights import Block, Matrix, Mlp, Moe, Norm


class Stack(NamedTuple):
    blocks: Sequence[Block]
    norm: Norm | None
    frequencies: Tensor
    rope_scale: float
    head: Matrix | None = None


def run_stack(
    ops: Ops,
    stack: Stack,
    x: Tensor,
    context: Context,
    attention: str,
    keep: Tensor | None = None,
    states: list[Tensor] | None = None,
) -> Tensor:
    """The outputs for packed tokens `x`, or for those in `keep`. `states` collects each layer's input.

    The residual stream stays in float32, and a pre-norm block leaves its last sum, `delta`, for the next norm to add.
    """
    rotation = ops.torch_op(rotation_at, context.positions_on(x.device), stack.frequencies, stack.rope_scale)
    residual, delta = ops.torch_op(_float32_copy, x), None
    for block in stack.blocks:
        if states is not None:
            states.append(_sum(residual, delta, x))
        first, second = block.norms
        if block.pre_norm:
            x = ops.add_norm(residual, delta, first)
        keys, values, slots = context.destination(block.cache_index, block.window, x, block.heads)
        q = ops.rotate_store(ops.linear(x, block.qkv), block.heads, rotation, keys, values, slots)
        keys, values = context.visible(block.cache_index, block.window, keys, values)
        trim = keep if block is stack.blocks[-1] else None  # past its keys, the last layer serves `keep` alone
        if trim is not None and not len(trim):
            return x[:0]
        attend = ops.attend if attention == ops.name else packed_attention(attention)
        x = attend(q, keys, values, context.spans[block.window]).flatten(1)
        if trim is not None:
            x, residual = x[trim], residual[trim]
        delta = ops.linear(x, [block.output])
        if block.pre_norm:
            delta = feed_forward(ops, block.mlp, ops.add_norm(residual, delta, second))
        else:
            delta = feed_forward(ops, block.mlp, ops.norm_add(residual, delta, first))
            x, delta = ops.norm_add(residual, delta, second), None
    x = ops.add_norm(residual, delta, stack.norm) if stack.norm else ops.torch_op(_sum, residual, delta, x)
    return ops.linear(x, [stack.head]) if stack.head else x


def feed_forward(ops: Ops, mlp: Mlp | Moe, x: Tensor) -> Tensor:
    if isinstance(mlp, Mlp):
        return ops.linear(ops.swiglu(x, mlp.gate, mlp.up), [mlp.down])
    chosen, weights = ops.route(x, mlp.routing)
    return ops.experts(x, chosen, weights, mlp.bank, feed_forward(ops, mlp.shared, x) if mlp.shared else None)


def _float32_copy(x: Tensor) -> Tensor:
    return x.to(torch.float32, copy=True)


def _sum(residual: Tensor, delta: Tensor | None, like: Tensor) -> Tensor:
    return (residual if delta is None else residual + delta).to(like.dtype, copy=True)
