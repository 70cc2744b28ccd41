"""Triton matrix products that read weights where and as they are stored: several at once, packed, or by expert.

M counts tokens, N a matrix's rows and K its columns.
"""

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("Triton is not installed; `pip install triton` makes this model much faster on a GPU") from error


@triton.jit
def _weights(
    data: tl.tensor, scales: tl.tensor, rows: tl.tensor, has_row: tl.tensor, start: int,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A [BLOCK_N, BLOCK_K] tile of a matrix, unpacked if it has BITS."""
    if BITS == 0:
        columns = start + tl.arange(0, BLOCK_K)
        tile = tl.load(data + rows[:, None] * K + columns[None, :], has_row[:, None] & (columns < K)[None, :], 0.0)
    else:
        LEVELS: tl.constexpr = 32 // BITS
        indices = start // LEVELS + tl.arange(0, BLOCK_K // LEVELS)
        inside = has_row[:, None] & (indices < K // LEVELS)[None, :]
        words = tl.load(data + rows[:, None] * (K // LEVELS) + indices[None, :], inside, 0)
        scale = tl.load(scales + rows[:, None] * (K // GROUP) + (indices // (GROUP // LEVELS))[None, :], inside, 0.0)
        levels = (words[:, :, None] >> (tl.arange(0, LEVELS) * BITS)[None, None, :]) & ((1 << BITS) - 1)
        tile = (levels - (1 << (BITS - 1))).to(tl.float32) * scale.to(tl.float32)[:, :, None]
        tile = tl.reshape(tile, (BLOCK_N, BLOCK_K))
    return tile


@triton.jit
def _product(
    x: tl.tensor, tokens: tl.tensor, has_token: tl.tensor, data: tl.tensor, scales: tl.tensor,
    rows: tl.tensor, has_row: tl.tensor, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[BLOCK_M, BLOCK_N] in float32. A single token would leave the tensor cores fifteen sixteenths idle."""
    sums = tl.zeros((BLOCK_N, BLOCK_K) if BLOCK_M == 1 else (BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + tokens[:, None] * K + columns[None, :], has_token[:, None] & (columns < K)[None, :], 0.0)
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
    """The products with up to three matrices, side by side; or, if GATED, the SwiGLU of the first two."""
    block, tokens = tl.program_id(0), tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    end = height + 0 * block  # a run-time value even where Triton has made `height` a constant
    if block >= tl.cdiv(end, BLOCK_N):
        block, out = block - tl.cdiv(end, BLOCK_N), out + end
        data, scales, end = data_2, scales_2, height_2 + 0 * block
        if block >= tl.cdiv(end, BLOCK_N):
            block, out = block - tl.cdiv(end, BLOCK_N), out + end
            data, scales, end = data_3, scales_3, height_3 + 0 * block
    rows = block * BLOCK_N + tl.arange(0, BLOCK_N)
    has_token, has_row = tokens < count, rows < end
    sums = _product(x, tokens, has_token, data, scales, rows, has_row, K, BITS, GROUP, BLOCK_M, BLOCK_N, BLOCK_K)
    if GATED:
        up = _product(x, tokens, has_token, data_2, scales_2, rows, has_row, K, BITS, GROUP, BLOCK_M, BLOCK_N, BLOCK_K)
        sums = sums * tl.sigmoid(sums) * up
    tl.store(out + tokens[:, None] * out_stride + rows[None, :], sums, has_token[:, None] & has_row[None, :])


@triton.jit
def _pointer(addresses: tl.tensor, like: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(addresses).to(like.dtype)
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)  # which allows 16-byte loads
    return pointer


@triton.jit
def experts_kernel(
    x: tl.tensor, out: tl.tensor, addresses: tl.tensor, data_like: tl.tensor, scales_like: tl.tensor,
    index: tl.tensor, bounds: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, ALIGNED: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """For each (token, expert) pair, the SwiGLU of the token if GATED, else the down projection of that.

    With BLOCK_M of 1, `index` holds each pair's expert. Otherwise this is a grouped GEMM: `index` lists the pairs
    sorted by expert, expert e's from `bounds[e]`, and each program takes one block of one expert's.
    """
    block = tl.program_id(1)
    if BLOCK_M == 1:
        expert = tl.load(index + block)
        pairs = block.to(tl.int64) + tl.arange(0, 1)
        has_pair = pairs >= 0
    else:
        experts = tl.arange(0, BLOCK_E)
        firsts = tl.load(bounds + experts, experts < EXPERTS, 0)
        ends = tl.load(bounds + experts + 1, experts < EXPERTS, 0)
        blocks = (ends - firsts + BLOCK_M - 1) // BLOCK_M
        after = tl.cumsum(blocks, 0)
        expert = tl.sum((after <= block).to(tl.int32))
        is_mine = experts == expert
        places = tl.sum(tl.where(is_mine, firsts + (block - after + blocks) * BLOCK_M, 0)) + tl.arange(0, BLOCK_M)
        has_pair = places < tl.sum(tl.where(is_mine, ends, 0))
        pairs = tl.load(index + places, has_pair, 0)
    if (expert < 0) | (expert >= EXPERTS):  # the grid allows for the most blocks there could be
        return
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    has_row, tokens = rows < N, pairs // TOP_K if GATED else pairs
    entry = addresses + expert * 6 + (0 if GATED else 4)
    data, scales = _pointer(entry, data_like, ALIGNED), _pointer(entry + 1, scales_like, False)
    sums = _product(x, tokens, has_pair, data, scales, rows, has_row, K, BITS, GROUP, BLOCK_M, BLOCK_N, BLOCK_K)
    if GATED:
        data, scales = _pointer(entry + 2, data_like, ALIGNED), _pointer(entry + 3, scales_like, False)
        up = _product(x, tokens, has_pair, data, scales, rows, has_row, K, BITS, GROUP, BLOCK_M, BLOCK_N, BLOCK_K)
        sums = sums * tl.sigmoid(sums) * up
    tl.store(out + pairs[:, None] * N + rows[None, :], sums, has_pair[:, None] & has_row[None, :])
