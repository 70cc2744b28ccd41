"""The per-token kernels around the matrix products. Each rounds once, when it stores."""

from typing import Any

from .cpu_attention import MAX_HEAD_SIZE
from .cpu_launch import Kernel, helper
from .cpu_simd import at, exp_negative, float_scratch, load, store

try:
    from numba import float32
except ImportError as error:
    raise ImportError("Numba is not installed") from error

PAIRINGS = {None: 0, "halves": 1, "adjacent": 2}


@helper
def _inverse_rms(x: Any, width: int, eps: float) -> float:
    total = float32(0)
    for i in range(width):
        total += load(x, i) * load(x, i)
    return float32((total / width + eps) ** -0.5)


@Kernel
def add_norm(begin: int, end: int, arguments: Any) -> None:
    residual, delta, has_delta, weight, eps, out, width = arguments[0]
    for token in range(begin, end):
        row = at(residual, token * width)
        if has_delta:
            for i in range(width):
                row[i] += load(delta, token * width + i)
        scale = _inverse_rms(row, width, eps)
        for i in range(width):
            store(out, token * width + i, row[i] * scale * load(weight, i))


@Kernel
def norm_add(begin: int, end: int, arguments: Any) -> None:
    residual, delta, weight, eps, out, width = arguments[0]
    for token in range(begin, end):
        row, change = at(residual, token * width), at(delta, token * width)
        scale = _inverse_rms(change, width, eps)
        for i in range(width):
            row[i] += load(change, i) * scale * load(weight, i)
            store(out, token * width + i, row[i])


@Kernel
def swiglu(begin: int, end: int, arguments: Any) -> None:
    gate_up, out, width = arguments[0]
    for token in range(begin, end):
        row = at(gate_up, 2 * token * width)
        for i in range(width):
            gate = load(row, i)
            small = exp_negative(-abs(gate))
            sigmoid = (small if gate < 0 else float32(1)) / (float32(1) + small)
            store(out, token * width + i, gate * sigmoid * load(row, width + i))


@Kernel
def rotate_store(begin: int, end: int, arguments: Any) -> None:
    qkv, rotation, pairing, normed, q_weight, q_eps, k_weight, k_eps, out = arguments[0][:9]
    keys, values, slots, slot_count, slot_stride, head_stride, q_heads, kv_heads, size = arguments[0][9:]
    head, half = float_scratch(MAX_HEAD_SIZE), size // 2
    for token in range(begin, end):
        if not 0 <= slots[token] < slot_count:
            continue
        row, slot = at(qkv, token * (q_heads + 2 * kv_heads) * size), slots[token] * slot_stride
        cos, sin = at(rotation, token * size), at(rotation, token * size + half)
        for h in range(q_heads + kv_heads):
            source = at(row, h * size)
            if h < q_heads:
                target, weight, eps = at(out, (token * q_heads + h) * size), q_weight, q_eps
            else:
                target, weight, eps = at(keys, slot + (h - q_heads) * head_stride), k_weight, k_eps
            scale = _inverse_rms(source, size, eps) if normed else float32(1)
            for i in range(size):
                head[i] = load(source, i) * scale * load(weight, i) if normed else load(source, i)
            if pairing == 0:
                for i in range(size):
                    store(target, i, head[i])
            else:
                step, partner = (1, half) if pairing == 1 else (2, 1)
                for i in range(half):
                    first, second = head[step * i], head[step * i + partner]
                    store(target, step * i, first * cos[i] - second * sin[i])
                    store(target, step * i + partner, second * cos[i] + first * sin[i])
        for h in range(kv_heads):
            for i in range(size):
                values[slot + h * head_stride + i] = row[(q_heads + kv_heads + h) * size + i]


@Kernel
def scatter_tokens(begin: int, end: int, arguments: Any) -> None:
    """Copy each token to the place of each of its experts."""
    x, places, top_k, out, width = arguments[0]
    for pair in range(begin, end):
        if places[pair] >= 0:
            source, target = at(x, pair // top_k * width), at(out, places[pair] * width)
            for i in range(width):
                target[i] = source[i]


@Kernel
def combine(begin: int, end: int, arguments: Any) -> None:
    """Each token's weighted expert outputs, on top of the shared experts'."""
    outputs, places, weights, top_k, shared, has_shared, sums, out, width = arguments[0]
    for token in range(begin, end):
        total = at(sums, token * width)
        for i in range(width):
            total[i] = load(shared, token * width + i) if has_shared else float32(0)
        for pair in range(token * top_k, (token + 1) * top_k):
            if places[pair] >= 0:
                output, weight = at(outputs, places[pair] * width), weights[pair]
                for i in range(width):
                    total[i] += weight * load(output, i)
        for i in range(width):
            store(out, token * width + i, total[i])
