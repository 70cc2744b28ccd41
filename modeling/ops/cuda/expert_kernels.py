"""The Triton kernels that route tokens and mix their experts."""

import triton
import triton.language as tl

from .matmul import NO_NORM, products


@triton.jit
def _pointer(addresses: tl.tensor, like: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(addresses).to(like.dtype)
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)  # which allows 16-byte loads
    return pointer


@triton.jit
def _matrix(
    entry: tl.tensor, data_like: tl.tensor, scales_like: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tuple:
    return _pointer(entry, data_like, ALIGNED), _pointer(entry + 1, scales_like, False)


@triton.jit
def experts_kernel(
    x: tl.tensor, out: tl.tensor, addresses: tl.tensor,
    data_like: tl.tensor, scales_like: tl.tensor,
    index: tl.tensor, bounds: tl.tensor, added: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ZEROS: tl.constexpr,
    GATED: tl.constexpr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, ALIGNED: tl.constexpr, ADAPTED: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """For each (token, expert) pair, the SwiGLU of the token if GATED, else the down projection of
    that.

    With BLOCK_M of 1, `index` holds each pair's expert. Otherwise this is a grouped GEMM: `index`
    lists the pairs sorted by expert, expert e's from `bounds[e]`, and each program takes one block
    of one expert's.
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
        places = tl.sum(
            tl.where(is_mine, firsts + (block - after + blocks) * BLOCK_M, 0)
        ) + tl.arange(0, BLOCK_M)
        has_pair = places < tl.sum(tl.where(is_mine, ends, 0))
        pairs = tl.load(index + places, has_pair, 0)
    if (expert < 0) | (expert >= EXPERTS):  # the grid allows for the most blocks there could be
        return
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    has_row, tokens = rows < N, pairs // TOP_K if GATED else pairs
    first = _matrix(addresses + expert * 6 + (0 if GATED else 4), data_like, scales_like, ALIGNED)
    second = _matrix(addresses + expert * 6 + 2, data_like, scales_like, ALIGNED)
    sums, up = products(
        x, tokens, has_pair, first, second, rows, has_row, first,
        K, BITS, GROUP, ZEROS, GATED, NO_NORM, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    inside = has_pair[:, None] & has_row[None, :]
    if ADAPTED:
        added += pairs[:, None] * (2 * N if GATED else N) + rows[None, :]
        sums += tl.load(added, inside, 0.0)
        if GATED:
            up += tl.load(added + N, inside, 0.0)
    if GATED:
        sums = sums * tl.sigmoid(sums) * up
    tl.store(out + pairs[:, None] * N + rows[None, :], sums, inside)


@triton.jit
def down_kernel(
    x: tl.tensor, out: tl.tensor, addresses: tl.tensor,
    data_like: tl.tensor, scales_like: tl.tensor,
    chosen: tl.tensor, weights: tl.tensor, shared: tl.tensor, added: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ZEROS: tl.constexpr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, ALIGNED: tl.constexpr,
    ADAPTED: tl.constexpr, HAS_SHARED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One token's down projections, weighted and summed on top of the shared experts' output."""
    token, rows = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_N,), tl.float32)
    if HAS_SHARED:
        total += tl.load(shared + token * N + rows, rows < N, 0.0).to(tl.float32)
    for rank in range(TOP_K):
        pair = token * TOP_K + rank
        expert = tl.minimum(tl.maximum(tl.load(chosen + pair), 0), EXPERTS - 1)
        down, pairs = (
            _matrix(addresses + expert * 6 + 4, data_like, scales_like, ALIGNED),
            pair + tl.arange(0, 1),
        )
        sums, _ = products(
            x, pairs, pairs >= 0, down, down, rows, rows < N, down,
            K, BITS, GROUP, ZEROS, False, NO_NORM, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
        output = tl.sum(sums, 0)
        if ADAPTED:
            output += tl.load(added + pair * N + rows, rows < N, 0.0)
        total += tl.load(weights + pair) * output
    tl.store(out + token * N + rows, total, rows < N)


@triton.jit
def route_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    chosen: tl.tensor, weights: tl.tensor, norm_min: float, counter: tl.tensor,
    total: tl.tensor, delta: tl.tensor, new_total: tl.tensor, norm_weight: tl.tensor, eps: float,
    WIDTH: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORM: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One logit of one token. The program that ends last also chooses that token's experts."""
    token, row = tl.program_id(1).to(tl.int64), tl.program_id(0) + tl.arange(0, 1)
    tokens, matrix = token + tl.arange(0, 1), (weight, weight)
    logit, _ = products(
        x, tokens, tokens >= 0, matrix, matrix, row, row < EXPERTS,
        (total, delta, new_total, norm_weight, eps), WIDTH, 0, 0, False, False, NORM, 1, 1, BLOCK_K,
    )  # fmt: skip
    logits = out + token * EXPERTS
    tl.store(logits + row, tl.sum(logit, 0))
    tl.debug_barrier()  # the store must come before the count, whichever threads make them
    if tl.atomic_add(counter + token, 1, sem="acq_rel") == EXPERTS - 1:
        tl.store(counter + token, 0)
        places = token * TOP_K
        _choose(logits, bias, chosen + places, weights + places, norm_min, EXPERTS, TOP_K, BLOCK_E)


@triton.jit
def _choose(
    logits: tl.tensor, bias: tl.tensor, chosen: tl.tensor, weights: tl.tensor, norm_min: float,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    """Ties go to the lower index, as in torch's CUDA top-k."""
    experts = tl.arange(0, BLOCK_E)
    exists = experts < EXPERTS
    values = tl.load(logits + experts, exists, -float("inf"), volatile=True)
    probabilities = tl.exp(values - tl.max(values))
    probabilities = probabilities / tl.sum(probabilities)
    scores = probabilities + tl.load(bias + experts, exists, 0.0)
    # NaN must not pick a wild index.
    scores = tl.where(exists, tl.where(scores == scores, scores, 0.0), -float("inf"))
    ranks = tl.full((BLOCK_E,), TOP_K, tl.int32)
    for rank in range(TOP_K):
        is_best = experts == tl.argmax(scores, 0, tie_break_left=True)
        ranks = tl.where(is_best, rank, ranks)
        scores = tl.where(is_best, -float("inf"), scores)
    taken = ranks < TOP_K
    total = tl.maximum(tl.sum(tl.where(taken, probabilities, 0.0)), norm_min)
    tl.store(chosen + ranks, experts, taken)
    tl.store(weights + ranks, probabilities / total, taken)


@triton.jit
def combine_kernel(
    outputs: tl.tensor, weights: tl.tensor, shared: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, HAS_SHARED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A token's weighted expert outputs, summed in a fixed order, on top of the shared experts'."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    if HAS_SHARED:
        total += tl.load(shared + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        total += tl.load(weights + pair) * tl.load(
            outputs + pair * WIDTH + columns, inside, 0.0
        ).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, inside)


@triton.jit
def adapters_kernel(
    x: tl.tensor, out: tl.tensor, chosen: tl.tensor,
    spans: tl.tensor, table: tl.tensor, scales: tl.tensor, like: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr, TOP_K: tl.constexpr, MOST: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    pair, matrix = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, columns = tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    token = pair // TOP_K if GATED else pair
    inputs = tl.load(x + token * K + columns, columns < K, 0.0).to(tl.float32)
    span = spans + tl.load(chosen + pair) * 6 + (2 * matrix if GATED else 4)
    first, count = tl.load(span), tl.load(span + 1)
    total = tl.zeros((BLOCK_N,), tl.float32)
    for i in range(MOST):
        if i < count:
            rank = table + 3 * (first + i)
            down = tl.load(_pointer(rank, like, False) + columns, columns < K, 0.0)
            up = tl.load(_pointer(rank + 1, like, False) + rows * tl.load(rank + 2), rows < N, 0.0)
            inner = tl.sum(down.to(tl.float32) * inputs) * tl.load(scales + first + i)
            total += up.to(tl.float32) * inner
    tl.store(out + (pair * tl.num_programs(1) + matrix) * N + rows, total, rows < N)
