"""Routing and mixing experts on Triton kernels."""

import torch
from torch import Tensor

from ..experts import ExpertBank, ExpertOps, RouterWeights
from ..ranks import Ranks
from ..weights import Matrix, OwedNorm
from .expert_kernels import (
    adapters_kernel,
    combine_kernel,
    down_kernel,
    experts_kernel,
    route_kernel,
)
from .ops import (
    NO_SPILLS,
    ROW_BLOCK,
    SMALL_BATCH,
    CudaOps,
    blocks,
    launch,
    norm_arguments,
    padded,
    tensors_of,
    tiling,
)


class CudaExpertOps(ExpertOps):
    ops: CudaOps

    def route(
        self, x: Tensor, router: RouterWeights, owed: OwedNorm | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        router.check(x)
        if len(x) > SMALL_BATCH:
            return super().route(x, router, owed)
        experts, (norm, kind) = len(router.bias), norm_arguments(x, owed)
        logits = x.new_empty(len(x), experts, dtype=torch.float32)
        weights = x.new_empty(len(x), router.top_k, dtype=torch.float32)
        chosen = x.new_empty(len(x), router.top_k, dtype=torch.int64)
        launch(
            route_kernel, (experts, len(x)), x, router.merged(), router.bias,
            logits, chosen, weights, float(router.norm_min), self.ops.counter(x), *norm,
            WIDTH=x.shape[1], EXPERTS=experts, TOP_K=router.top_k, NORM=kind,
            BLOCK_E=padded(experts), BLOCK_K=min(padded(x.shape[1]), 4096), num_warps=8,
            **NO_SPILLS,
        )  # fmt: skip
        return logits, weights, chosen

    def mix(
        self, x: Tensor, chosen: Tensor, weights: Tensor, bank: ExpertBank, shared: Tensor | None
    ) -> Tensor:
        bank.check(x, chosen, weights, shared)
        gate, up, down = bank.experts[0]
        count, pairs = len(bank.experts), chosen.numel()
        common = {"EXPERTS": count, "TOP_K": chosen.shape[1], "ALIGNED": bank.is_aligned}
        common["ADAPTED"] = bool(bank.ranks)
        index = bounds = chosen.flatten()
        per_expert = 1
        # Now many experts serve several tokens, and should be read once.
        if len(x) > 1 and 2 * pairs > count:
            in_order, index = index.sort()
            bounds = torch.searchsorted(in_order, torch.arange(count + 1, device=x.device))
            per_expert = max(pairs // count, 2)

        def added(rows: Tensor, matrix: Matrix) -> Tensor:
            ranks = bank.ranks
            return (
                _adapters_share(rows, chosen, ranks, matrix.rows, matrix is gate) if ranks else rows
            )

        def by_pair(rows: Tensor, matrix: Matrix) -> Tensor:
            tiles = tiling(per_expert, [gate, up] if matrix is gate else [down], x.dtype)
            outputs = x.new_empty(pairs, matrix.rows)
            most = pairs if per_expert == 1 else pairs // tiles["BLOCK_M"] + min(count, pairs)
            launch(
                experts_kernel, (blocks(matrix.rows, tiles["BLOCK_N"]), most),
                rows, outputs, bank.addresses, *tensors_of(matrix), index, bounds,
                added(rows, matrix), N=matrix.rows, GATED=matrix is gate,
                BLOCK_E=padded(count), **common, **tiles,
            )  # fmt: skip
            return outputs

        inner, out, addend = by_pair(x, gate), torch.empty_like(x), x if shared is None else shared
        if per_expert == 1:
            tiles = tiling(1, [down], x.dtype) | NO_SPILLS
            launch(
                down_kernel, (blocks(down.rows, tiles["BLOCK_N"]), len(x)),
                inner, out, bank.addresses, *tensors_of(down), chosen, weights, addend,
                added(inner, down), N=down.rows, HAS_SHARED=shared is not None, **common, **tiles,
            )  # fmt: skip
        else:
            launch(
                combine_kernel, (len(x), blocks(down.rows, ROW_BLOCK)),
                by_pair(inner, down), weights, addend, out, WIDTH=down.rows,
                TOP_K=chosen.shape[1], HAS_SHARED=shared is not None, BLOCK=ROW_BLOCK,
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
