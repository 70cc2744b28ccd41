"""Triton matrix products that read weights where and as they are stored: several at once, or
packed.

M counts tokens, N a matrix's rows and K its columns.
"""

import triton
import triton.language as tl

# What a product does to its input first. A first norm has no delta to add.
NO_NORM, FIRST_NORM, NORM_OF_SUM, SUM_OF_NORM = (tl.constexpr(kind) for kind in range(4))


@triton.jit
def _weights(
    data: tl.tensor, scales: tl.tensor, rows: tl.tensor, has_row: tl.tensor, start: int,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ZEROS: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A [BLOCK_N, BLOCK_K] tile of a matrix, unpacked if it has BITS."""
    if BITS == 0:
        columns = start + tl.arange(0, BLOCK_K)
        tile = tl.load(
            data + rows[:, None] * K + columns[None, :],
            has_row[:, None] & (columns < K)[None, :],
            0.0,
        )
    else:
        LEVELS: tl.constexpr = 32 // BITS
        indices = start // LEVELS + tl.arange(0, BLOCK_K // LEVELS)
        inside = has_row[:, None] & (indices < K // LEVELS)[None, :]
        words = tl.load(data + rows[:, None] * (K // LEVELS) + indices[None, :], inside, 0)
        GROUPS: tl.constexpr = K // GROUP
        groups = indices // (GROUP // LEVELS)
        entries = scales + rows[:, None] * (2 * GROUPS if ZEROS else GROUPS) + groups[None, :]
        shifts = tl.arange(0, LEVELS) * BITS
        levels = (words[:, :, None] >> shifts[None, None, :]) & ((1 << BITS) - 1)
        if ZEROS:
            levels -= tl.load(entries + GROUPS, inside, 0.0).to(tl.float32).to(tl.int32)[:, :, None]
        else:
            levels -= 1 << (BITS - 1)
        tile = levels.to(tl.float32) * tl.load(entries, inside, 0.0).to(tl.float32)[:, :, None]
        tile = tl.reshape(tile, (BLOCK_N, BLOCK_K))
    return tile


@triton.jit
def _norm_inputs(
    norm: tl.tuple, columns: tl.tensor, K: tl.constexpr, NORM: tl.constexpr
) -> tl.tuple:  # fmt: skip
    """A stretch of the residual stream, and of what is normed."""
    total = tl.load(norm[0] + columns, columns < K, 0.0)
    normed = total
    if NORM != FIRST_NORM:
        normed = tl.load(norm[1] + columns, columns < K, 0.0).to(tl.float32)
        if NORM == NORM_OF_SUM:
            total += normed
            normed = total
    return total, normed


@triton.jit
def products(
    x: tl.tensor, tokens: tl.tensor, has_token: tl.tensor, first: tl.tuple, second: tl.tuple,
    rows: tl.tensor, has_row: tl.tensor, norm: tl.tuple,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ZEROS: tl.constexpr,
    PAIRED: tl.constexpr, NORM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """[BLOCK_M, BLOCK_N] in float32, with the `first` matrix and, if PAIRED, the `second`.

    With NORM there is one token, which every program works out from `norm`: the total, the delta,
    the new total, the weight and the epsilon. The first program also writes it to `x`.
    """
    if NORM != NO_NORM:
        squares = tl.zeros((BLOCK_K,), tl.float32)
        for start in range(0, K, BLOCK_K):
            _, normed = _norm_inputs(norm, start + tl.arange(0, BLOCK_K), K, NORM)
            squares += normed * normed
        inverse = tl.rsqrt(tl.sum(squares) / K + norm[4])
    # A single token would leave the tensor cores fifteen sixteenths idle.
    sums = tl.zeros((BLOCK_N, BLOCK_K) if BLOCK_M == 1 else (BLOCK_M, BLOCK_N), tl.float32)
    other_sums = sums
    for start in range(0, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        if NORM == NO_NORM:
            inside = has_token[:, None] & (columns < K)[None, :]
            inputs = tl.load(x + tokens[:, None] * K + columns[None, :], inside, 0.0)
        else:
            total, normed = _norm_inputs(norm, columns, K, NORM)
            normed = normed * inverse * tl.load(norm[3] + columns, columns < K, 0.0).to(tl.float32)
            if NORM == SUM_OF_NORM:
                total += normed
                normed = total
            writes = columns < tl.where(tl.program_id(0) == 0, K, 0)
            tl.store(norm[2] + columns, total, writes)
            tl.store(x + columns, normed, writes)
            inputs = normed.to(x.dtype.element_ty)[None, :]
        tile = _weights(
            first[0], first[1], rows, has_row, start, K, BITS, GROUP, ZEROS, BLOCK_N, BLOCK_K
        )
        sums = _add_product(sums, inputs, tile, BLOCK_M)
        if PAIRED:
            tile = _weights(
                second[0], second[1], rows, has_row, start, K, BITS, GROUP, ZEROS, BLOCK_N, BLOCK_K
            )
            other_sums = _add_product(other_sums, inputs, tile, BLOCK_M)
    if BLOCK_M == 1:
        sums, other_sums = tl.sum(sums, 1)[None, :], tl.sum(other_sums, 1)[None, :]
    return sums, other_sums


@triton.jit
def _add_product(
    sums: tl.tensor, inputs: tl.tensor, tile: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tensor:
    if BLOCK_M == 1:
        sums += tile.to(tl.float32) * inputs.to(tl.float32)
    else:
        sums = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["count"])
def linear_kernel(
    x: tl.tensor, out: tl.tensor, count: int,
    data: tl.tensor, scales: tl.tensor, height: int,
    data_2: tl.tensor, scales_2: tl.tensor, height_2: int,
    data_3: tl.tensor, scales_3: tl.tensor, height_3: int, out_stride: int,
    total: tl.tensor, delta: tl.tensor, new_total: tl.tensor, norm_weight: tl.tensor, eps: float,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ZEROS: tl.constexpr,
    GATED: tl.constexpr, NORM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """The products with up to three matrices, side by side; or, if GATED, the SwiGLU of two."""
    block = tl.program_id(0)
    tokens = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    end = height + 0 * block  # a run-time value even where Triton has made `height` a constant
    if block >= tl.cdiv(end, BLOCK_N):
        block, out = block - tl.cdiv(end, BLOCK_N), out + end
        data, scales, end = data_2, scales_2, height_2 + 0 * block
        if block >= tl.cdiv(end, BLOCK_N):
            block, out = block - tl.cdiv(end, BLOCK_N), out + end
            data, scales, end = data_3, scales_3, height_3 + 0 * block
    rows = block * BLOCK_N + tl.arange(0, BLOCK_N)
    has_token, has_row = tokens < count, rows < end
    sums, up = products(
        x, tokens, has_token, (data, scales), (data_2, scales_2), rows, has_row,
        (total, delta, new_total, norm_weight, eps),
        K, BITS, GROUP, ZEROS, GATED, NORM, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    if GATED:
        sums = sums * tl.sigmoid(sums) * up
    inside = has_token[:, None] & has_row[None, :]
    tl.store(out + tokens[:, None] * out_stride + rows[None, :], sums, inside)
