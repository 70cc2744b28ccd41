"""Routing and mixing experts on Triton kernels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..experts import ExpertBank, ExpertOps, RouterWeights
from ..ranks import Ranks
from .matmul import product
from .ops import ROW_BLOCK, SMALL_BATCH, blocks, launch, padded, tensors_of, tiling


class CudaExpertOps(ExpertOps):
    def route(self, x: Tensor, router: RouterWeights) -> tuple[Tensor, Tensor, Tensor]:
        router.check(x)
        if len(x) > SMALL_BATCH:
            return super().route(x, router)
        experts = len(router.bias)
        logits = x.new_empty(len(x), experts, dtype=torch.float32)
        weights = x.new_empty(len(x), router.top_k, dtype=torch.float32)
        chosen = x.new_empty(len(x), router.top_k, dtype=torch.int64)
        launch(
            route_kernel, (len(x),), x, router.merged(), router.bias,
            logits, chosen, weights, float(router.norm_min),
            WIDTH=x.shape[1], EXPERTS=experts, TOP_K=router.top_k,
            BLOCK_E=padded(experts), BLOCK_K=128, num_warps=8,
        )  # fmt: skip
        return logits, weights, chosen

    def mix(
        self, x: Tensor, chosen: Tensor, weights: Tensor, bank: ExpertBank, shared: Tensor | None
    ) -> Tensor:
        bank.check(x, chosen, weights, shared)
        gate, _, down = bank.experts[0]
        count, pairs = len(bank.experts), chosen.numel()
        index = bounds = chosen.flatten()
        per_expert = 1
        # Now many experts serve several tokens, and should be read once.
        if len(x) > 1 and 2 * pairs > count:
            in_order, index = index.sort()
            bounds = torch.searchsorted(in_order, torch.arange(count + 1, device=x.device))
            per_expert = max(pairs // count, 2)

        rows = x
        for matrix in (gate, down):
            tiles, outputs = tiling(per_expert, matrix, x.dtype), x.new_empty(pairs, matrix.rows)
            most_blocks = (
                pairs if per_expert == 1 else pairs // tiles["BLOCK_M"] + min(count, pairs)
            )
            added = outputs
            if bank.ranks:
                added = _adapters_share(rows, chosen, bank.ranks, matrix.rows, matrix is gate)
            launch(
                experts_kernel, (blocks(matrix.rows, tiles["BLOCK_N"]), most_blocks),
                rows, outputs, bank.addresses, *tensors_of(matrix), index, bounds, added,
                N=matrix.rows, GATED=matrix is gate, EXPERTS=count, ADAPTED=bool(bank.ranks),
                TOP_K=chosen.shape[1], ALIGNED=bank.is_aligned,
                BLOCK_E=padded(count), **tiles,
            )  # fmt: skip
            rows = outputs

        out = torch.empty_like(x)
        launch(
            combine_kernel, (len(x), blocks(x.shape[1], ROW_BLOCK)),
            rows, weights, x if shared is None else shared, out,
            WIDTH=x.shape[1], TOP_K=chosen.shape[1], HAS_SHARED=shared is not None, BLOCK=ROW_BLOCK,
        )  # fmt: skip
        return out


def _adapters_share(x: Tensor, chosen: Tensor, ranks: Ranks, height: int, gated: bool) -> Tensor:
    """What adapters add to each pair's gate and up products, or to its down product."""
    out = x.new_empty(chosen.numel(), 1 + gated, height, dtype=torch.float32)
    launch(
        adapters_kernel, (len(out), 1 + gated, blocks(height, ROW_BLOCK)),
        x, out, chosen, ranks.spans, ranks.table, ranks.scales, ranks.like,
        N=height, K=x.shape[1], GATED=gated, TOP_K=chosen.shape[1], MOST=ranks.most,
        BLOCK_N=ROW_BLOCK, BLOCK_K=padded(x.shape[1]), num_warps=8,
    )  # fmt: skip
    return out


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


@triton.jit
def _pointer(addresses: tl.tensor, like: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(addresses).to(like.dtype)
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)  # which allows 16-byte loads
    return pointer


@triton.jit
def experts_kernel(
    x: tl.tensor, out: tl.tensor, addresses: tl.tensor,
    data_like: tl.tensor, scales_like: tl.tensor,
    index: tl.tensor, bounds: tl.tensor, added: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr,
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
    entry = addresses + expert * 6 + (0 if GATED else 4)
    data, scales = _pointer(entry, data_like, ALIGNED), _pointer(entry + 1, scales_like, False)
    sums = product(
        x, tokens, has_pair, data, scales, rows, has_row, K, BITS, GROUP, BLOCK_M, BLOCK_N, BLOCK_K
    )
    inside = has_pair[:, None] & has_row[None, :]
    if ADAPTED:
        added += pairs[:, None] * (2 * N if GATED else N) + rows[None, :]
        sums += tl.load(added, inside, 0.0)
    if GATED:
        data, scales = (
            _pointer(entry + 2, data_like, ALIGNED),
            _pointer(entry + 3, scales_like, False),
        )
        up = product(
            x,
            tokens,
            has_pair,
            data,
            scales,
            rows,
            has_row,
            K,
            BITS,
            GROUP,
            BLOCK_M,
            BLOCK_N,
            BLOCK_K,
        )
        if ADAPTED:
            up += tl.load(added + N, inside, 0.0)
        sums = sums * tl.sigmoid(sums) * up
    tl.store(out + pairs[:, None] * N + rows[None, :], sums, inside)


@triton.jit
def route_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    chosen: tl.tensor, weights: tl.tensor, norm_min: float,
    WIDTH: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One token's logits, softmax and top k.

    Ties go to the lower index, as in torch's CUDA top-k.
    """
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_E)
    exists = experts < EXPERTS
    products = tl.zeros((BLOCK_E, BLOCK_K), tl.float32)
    for start in range(0, WIDTH, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        row = tl.load(x + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        inside = exists[:, None] & (columns < WIDTH)[None, :]
        products += (
            tl.load(weight + experts[:, None] * WIDTH + columns[None, :], inside, 0.0)
            * row[None, :]
        )
    logits = tl.where(exists, tl.sum(products, 1), -float("inf"))
    tl.store(out + token * EXPERTS + experts, logits, exists)
    probabilities = tl.exp(logits - tl.max(logits))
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
    tl.store(chosen + token * TOP_K + ranks, experts, taken)
    tl.store(weights + token * TOP_K + ranks, probabilities / total, taken)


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
