"""The fused ops on Triton kernels. Nothing here reads a value back from the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .cuda_graph import record_graph
from .cuda_kernels import combine_kernel, gate_kernel, norm_kernel, rotate_store_kernel, route_kernel
from .cuda_matmul import experts_kernel, linear_kernel
from .ops import Ops
from .ops_checks import check_experts, check_norm, check_rotation, check_routing, check_rows
from .weights import ExpertBank, Heads, Matrix, Norm, Routing

# Up to this many tokens a step is bound by launches and by reading the weights. Beyond it cuBLAS is better.
SMALL_BATCH = 32
ROW_BLOCK = 1024


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **constants)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def tiling(tokens: int, matrix: Matrix, dtype: torch.dtype) -> dict[str, int]:
    """Few tokens get narrow, deep tiles, so that even a small matrix is read by every multiprocessor."""
    if tokens == 1:
        m, n, k, warps = 1, 4, 1024, 4
    elif dtype == torch.float32:
        m, n, k, warps = 16, 32, 32, 4
    elif tokens <= SMALL_BATCH:
        m, n, k, warps = max(padded(tokens), 16), 16, 128 if matrix.bits else 256, 4
    else:
        m, n, k, warps = (64, 64, 64, 4) if tokens <= 128 or matrix.bits else (128, 128, 64, 8)
    shape = {"K": matrix.columns, "BITS": matrix.bits, "GROUP": matrix.group}
    # Left to itself, the assembler would spill a few registers to reach a rounder number of them.
    options = {"num_warps": warps, "num_stages": 3} | ({"maxnreg": 255} if m > 1 else {})
    return shape | {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k} | options


def tensors_of(matrix: Matrix) -> tuple[Tensor, Tensor]:
    return matrix.data, matrix.data if matrix.scales is None else matrix.scales


class CudaOps(Ops):
    name = "triton"
    spare_bytes = 1 << 30
    prefill_chunk = 8192
    is_asynchronous = True
    check_prompts = (20, 400, 1500)

    def capture(self, run: Callable[[Ops], Tensor], device: torch.device) -> Callable[[], Tensor]:
        return record_graph(lambda: run(self), device)

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        return self._norm(residual, delta, norm, pre_norm=True)

    def norm_add(self, residual: Tensor, delta: Tensor, norm: Norm) -> Tensor:
        return self._norm(residual, delta, norm, pre_norm=False)

    def linear(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        check_rows(x)
        for matrix in matrices:
            matrix.check(x)
        out = x.new_empty(len(x), sum(matrix.rows for matrix in matrices))
        if 1 < len(matrices) <= 3 and len(x) <= SMALL_BATCH and len({matrix.format for matrix in matrices}) == 1:
            self._linear(x, matrices, out)
            return out
        for matrix, columns in zip(matrices, out.split([matrix.rows for matrix in matrices], 1)):
            if len(x) == 1 or matrix.data.dtype != x.dtype:
                self._linear(x, [matrix], columns)
            else:
                torch.mm(x, matrix.data.T, out=columns)
        return out

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        check_rows(x)
        gate.check(x)
        up.check(x)
        if gate.rows != up.rows:
            raise ValueError(f"the gate projection has {gate.rows} rows but the up projection {up.rows}")
        out = x.new_empty(len(x), gate.rows)
        if len(x) <= SMALL_BATCH and gate.format == up.format:
            self._linear(x, [gate, up], out, gated=True)
        else:
            grid = len(x), blocks(gate.rows, ROW_BLOCK)
            launch(gate_kernel, grid, self.linear(x, [gate, up]), out, WIDTH=gate.rows, BLOCK=ROW_BLOCK)
        return out

    def rotate_store(
        self, qkv: Tensor, heads: Heads, rotation: Tensor, keys: Tensor, values: Tensor, slots: Tensor
    ) -> Tensor:
        check_rotation(qkv, heads, rotation, keys, values, slots)
        out = qkv.new_empty(len(qkv), heads.queries, heads.size)
        q_norm, k_norm = heads.q_norm or Norm(qkv, 0), heads.k_norm or Norm(qkv, 0)
        launch(
            rotate_store_kernel, (len(qkv), heads.queries + heads.keys),
            qkv, rotation, q_norm.weight, k_norm.weight, float(q_norm.eps), float(k_norm.eps),
            out, keys, values, slots, len(keys), *keys.stride()[:2],
            Q_HEADS=heads.queries, KV_HEADS=heads.keys, SIZE=heads.size, BLOCK=padded(heads.size // 2),
            NORMED=heads.q_norm is not None, ROTATED=heads.rope is not None, ADJACENT=heads.rope == "adjacent",
            num_warps=1,
        )  # fmt: skip
        return out

    def route(self, x: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        check_routing(x, routing)
        if len(x) > SMALL_BATCH:
            return super().route(x, routing)
        chosen, weights = (x.new_empty(len(x), routing.top_k, dtype=dtype) for dtype in (torch.int64, torch.float32))
        launch(
            route_kernel, (len(x),), x, routing.weight, routing.bias, chosen, weights, float(routing.norm_min),
            WIDTH=x.shape[1], EXPERTS=len(routing.bias), TOP_K=routing.top_k,
            BLOCK_E=padded(len(routing.bias)), BLOCK_K=128, num_warps=8,
        )  # fmt: skip
        return chosen, weights

    def experts(self, x: Tensor, chosen: Tensor, weights: Tensor, bank: ExpertBank, shared: Tensor | None) -> Tensor:
        check_experts(x, chosen, weights, bank, shared)
        (gate, _, down), count, pairs = bank.experts[0], len(bank.experts), chosen.numel()
        index = bounds = chosen.flatten()
        per_expert = 1
        if len(x) > 1 and 2 * pairs > count:  # now many experts serve several tokens, and should be read once
            in_order, index = index.sort()
            bounds = torch.searchsorted(in_order, torch.arange(count + 1, device=x.device))
            per_expert = max(pairs // count, 2)
        rows = x
        for matrix in (gate, down):
            tiles, outputs = tiling(per_expert, matrix, x.dtype), x.new_empty(pairs, matrix.rows)
            most_blocks = pairs if per_expert == 1 else pairs // tiles["BLOCK_M"] + min(count, pairs)
            launch(
                experts_kernel, (blocks(matrix.rows, tiles["BLOCK_N"]), most_blocks),
                rows, outputs, bank.addresses, *tensors_of(matrix), index, bounds,
                N=matrix.rows, GATED=matrix is gate, EXPERTS=count, TOP_K=chosen.shape[1], ALIGNED=bank.is_aligned,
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

    def _norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, pre_norm: bool) -> Tensor:
        check_norm(residual, delta, norm)
        out, width = norm.weight.new_empty(residual.shape), residual.shape[1]
        launch(
            norm_kernel, (len(out),), residual, out if delta is None else delta, norm.weight, out, float(norm.eps),
            WIDTH=width, BLOCK=padded(width), HAS_DELTA=delta is not None, PRE_NORM=pre_norm,
            num_warps=min(max(padded(width) // 256, 1), 16),
        )  # fmt: skip
        return out

    def _linear(self, x: Tensor, matrices: Sequence[Matrix], out: Tensor, gated: bool = False) -> None:
        tiles = tiling(len(x), matrices[0], x.dtype)
        row_blocks = sum(blocks(matrix.rows, tiles["BLOCK_N"]) for matrix in (matrices[:1] if gated else matrices))
        three = [*matrices, matrices[0], matrices[0]][:3]  # the grid never reaches the fillers
        launch(
            linear_kernel, (row_blocks, blocks(len(x), tiles["BLOCK_M"])), x, out, len(x),
            *(part for matrix in three for part in (*tensors_of(matrix), matrix.rows)), out.stride(0),
            GATED=gated, **tiles,
        )  # fmt: skip
