"""Triton matrix products that read weights where and as they are stored: several at once, or
packed.

M counts tokens, N a matrix's rows and K its columns.
"""

import triton
import triton.language as tl


@triton.jit
def _weights(
    data: tl.tensor, scales: tl.tensor, rows: tl.tensor, has_row: tl.tensor, start: int,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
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
        scale = tl.load(
            scales + rows[:, None] * (K // GROUP) + (indices // (GROUP // LEVELS))[None, :],
            inside,
            0.0,
        )
        levels = (words[:, :, None] >> (tl.arange(0, LEVELS) * BITS)[None, None, :]) & (
            (1 << BITS) - 1
        )
        tile = (levels - (1 << (BITS - 1))).to(tl.float32) * scale.to(tl.float32)[:, :, None]
        tile = tl.reshape(tile, (BLOCK_N, BLOCK_K))
    return tile


@triton.jit
def product(
    x: tl.tensor, tokens: tl.tensor, has_token: tl.tensor, data: tl.tensor, scales: tl.tensor,
    rows: tl.tensor, has_row: tl.tensor, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[BLOCK_M, BLOCK_N] in float32.

    A single token would leave the tensor cores fifteen sixteenths idle.
    """
    sums = tl.zeros((BLOCK_N, BLOCK_K) if BLOCK_M == 1 else (BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        inputs = tl.load(
            x + tokens[:, None] * K + columns[None, :],
            has_token[:, None] & (columns < K)[None, :],
            0.0,
        )
        tile = _weights(data, scales, rows, has_row, start, K, BITS, GROUP, BLOCK_N, BLOCK_K)
        if BLOCK_M == 1:
            sums += tile.to(tl.float32) * inputs.to(tl.float32)
        else:
            sums = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), sums, input_precision="ieee")
    if BLOCK_M == 1:
        sums = tl.sum(sums, 1)[None, :]
    return sums


@triton.jit(do_not_specialize=["count"])
def linear_kernel(
    x: tl.tensor, out: tl.tensor, count: int,
    data: tl.tensor, scales: tl.tensor, height: int,
    data_2: tl.tensor, scales_2: tl.tensor, height_2: int,
    data_3: tl.tensor, scales_3: tl.tensor, height_3: int, out_stride: int,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """The products with up to three matrices, side by side; or, if GATED, the SwiGLU of the first
    two."""
    block, tokens = (
        tl.program_id(0),
        tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M),
    )
    end = height + 0 * block  # a run-time value even where Triton has made `height` a constant
    if block >= tl.cdiv(end, BLOCK_N):
        block, out = block - tl.cdiv(end, BLOCK_N), out + end
        data, scales, end = data_2, scales_2, height_2 + 0 * block
        if block >= tl.cdiv(end, BLOCK_N):
            block, out = block - tl.cdiv(end, BLOCK_N), out + end
            data, scales, end = data_3, scales_3, height_3 + 0 * block
    rows = block * BLOCK_N + tl.arange(0, BLOCK_N)
    has_token, has_row = tokens < count, rows < end
    sums = product(
        x, tokens, has_token, data, scales, rows, has_row, K, BITS, GROUP, BLOCK_M, BLOCK_N, BLOCK_K
    )
    if GATED:
        up = product(
            x,
            tokens,
            has_token,
            data_2,
            scales_2,
            rows,
            has_row,
            K,
            BITS,
            GROUP,
            BLOCK_M,
            BLOCK_N,
            BLOCK_K,
        )
        sums = sums * tl.sigmoid(sums) * up
    tl.store(
        out + tokens[:, None] * out_stride + rows[None, :],
        sums,
        has_token[:, None] & has_row[None, :],
    )
