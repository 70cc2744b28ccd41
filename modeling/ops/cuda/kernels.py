"""Triton kernels for everything around the matrix products.

All compute in float32 and round once, when they store.
"""

import triton
import triton.language as tl


@triton.jit
def norm_kernel(
    residual: tl.tensor, delta: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, HAS_DELTA: tl.constexpr, PRE_NORM: tl.constexpr,
) -> None:  # fmt: skip
    """One token: `add_norm` if PRE_NORM, else `norm_add`."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(residual + offsets, inside, 0.0)
    scale = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if HAS_DELTA:
        change = tl.load(delta + offsets, inside, 0.0).to(tl.float32)
        if not PRE_NORM:
            change = change * tl.rsqrt(tl.sum(change * change) / WIDTH + eps) * scale
        total += change
        tl.store(residual + offsets, total, inside)
    if PRE_NORM:
        total = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * scale
    tl.store(out + offsets, total, inside)


@triton.jit(do_not_specialize=["slot_count"], do_not_specialize_on_alignment=["slots"])
def rotate_store_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_stride: int, k_stride: int, v_stride: int,
    angles: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, q_eps: float, k_eps: float,
    out: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor,
    slot_count: int, slot_stride: int, head_stride: int,
    Q_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    NORMED: tl.constexpr, ROTATED: tl.constexpr, ADJACENT: tl.constexpr,
) -> None:  # fmt: skip
    """One query or key head of one token. A key head takes its value head along."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    pairs = tl.arange(0, BLOCK)
    inside = pairs < SIZE // 2
    left = 2 * pairs if ADJACENT else pairs
    right = left + 1 if ADJACENT else left + SIZE // 2
    source = q + token * q_stride + head * SIZE
    if head >= Q_HEADS:
        source = k + token * k_stride + (head - Q_HEADS) * SIZE
    first = tl.load(source + left, inside, 0.0).to(tl.float32)
    second = tl.load(source + right, inside, 0.0).to(tl.float32)
    if NORMED:
        weight, eps = q_weight, q_eps
        if head >= Q_HEADS:
            weight, eps = k_weight, k_eps
        scale = tl.rsqrt(tl.sum(first * first + second * second) / SIZE + eps)
        first = first * scale * tl.load(weight + left, inside, 0.0).to(tl.float32)
        second = second * scale * tl.load(weight + right, inside, 0.0).to(tl.float32)
    if ROTATED:
        cos = tl.load(angles + token * SIZE + pairs, inside, 0.0)
        sin = tl.load(angles + token * SIZE + SIZE // 2 + pairs, inside, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    if head < Q_HEADS:
        target = out + (token * Q_HEADS + head) * SIZE
        tl.store(target + left, first, inside)
        tl.store(target + right, second, inside)
    else:
        slot = tl.load(slots + token).to(tl.int64)
        offset = slot * slot_stride + (head - Q_HEADS).to(tl.int64) * head_stride
        value = v + token * v_stride + (head - Q_HEADS) * SIZE
        if (slot >= 0) & (slot < slot_count):
            tl.store(keys + offset + left, first, inside)
            tl.store(keys + offset + right, second, inside)
            tl.store(values + offset + left, tl.load(value + left, inside), inside)
            tl.store(values + offset + right, tl.load(value + right, inside), inside)


@triton.jit
def gate_kernel(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * token * WIDTH + columns, columns < WIDTH).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)
