"""The per-token kernels around the matrix products. Each rounds once, when it stores."""

from numba import float32

from .attention import MAX_HEAD_SIZE
from .launch import Kernel, Pointer, helper
from .simd import at, exp_negative, load, scratch, store

UNROTATED, HALVES, ADJACENT = range(3)


@helper
def _inverse_rms(x: Pointer, width: int, eps: float) -> float:
    total = float32(0)
    for i in range(width):
        total += load(x, i) * load(x, i)
    return float32((total / width + eps) ** -0.5)


@Kernel
def add_norm(begin: int, end: int, arguments: Pointer) -> None:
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
def norm_add(begin: int, end: int, arguments: Pointer) -> None:
    residual, delta, weight, eps, out, width = arguments[0]
    for token in range(begin, end):
        row, change = at(residual, token * width), at(delta, token * width)
        scale = _inverse_rms(change, width, eps)
        for i in range(width):
            row[i] += load(change, i) * scale * load(weight, i)
            store(out, token * width + i, row[i])


@Kernel
def silu_product(begin: int, end: int, arguments: Pointer) -> None:
    gate_up, out, width = arguments[0]
    for token in range(begin, end):
        row = at(gate_up, 2 * token * width)
        for i in range(width):
            gate = load(row, i)
            small = exp_negative(-abs(gate))
            sigmoid = (small if gate < 0 else float32(1)) / (float32(1) + small)
            store(out, token * width + i, gate * sigmoid * load(row, width + i))


@Kernel
def rotate_store(begin: int, end: int, arguments: Pointer) -> None:
    q, q_stride, k, k_stride, v, v_stride, q_heads, kv_heads, size, out = arguments[0][:10]
    angles, pairing, normed, q_weight, q_eps, k_weight, k_eps = arguments[0][10:17]
    keys, values, slots, slot_count, slot_stride, head_stride = arguments[0][17:]
    head, half = scratch(MAX_HEAD_SIZE), size // 2
    for token in range(begin, end):
        if not 0 <= slots[token] < slot_count:
            continue
        slot = slots[token] * slot_stride
        cos, sin = at(angles, token * size), at(angles, token * size + half)
        for h in range(q_heads + kv_heads):
            if h < q_heads:
                source, weight, eps = at(q, token * q_stride + h * size), q_weight, q_eps
                target = at(out, (token * q_heads + h) * size)
            else:
                source, weight, eps = (
                    at(k, token * k_stride + (h - q_heads) * size),
                    k_weight,
                    k_eps,
                )
                target = at(keys, slot + (h - q_heads) * head_stride)
            scale = _inverse_rms(source, size, eps) if normed else float32(1)
            for i in range(size):
                head[i] = load(source, i) * scale * load(weight, i) if normed else load(source, i)
            if pairing == UNROTATED:
                for i in range(size):
                    store(target, i, head[i])
            else:
                step, partner = (1, half) if pairing == HALVES else (2, 1)
                for i in range(half):
                    first, second = head[step * i], head[step * i + partner]
                    store(target, step * i, first * cos[i] - second * sin[i])
                    store(target, step * i + partner, second * cos[i] + first * sin[i])
        for h in range(kv_heads):
            for i in range(size):
                values[slot + h * head_stride + i] = v[token * v_stride + h * size + i]
