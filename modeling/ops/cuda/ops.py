"""The fused ops on Triton kernels. Nothing here reads a value back from the device."""

from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from ..plain import Ops
from ..shapes import check_norm, check_rotation, check_rows, check_swiglu
from ..weights import Destination, Matrix, NormWeights, Pairing, Rotation
from .graph import record_graph
from .kernels import gate_kernel, norm_kernel, rotate_store_kernel
from .matmul import linear_kernel

# Up to this many tokens a step is bound by launches and by reading the weights. Beyond it cuBLAS is
# better.
SMALL_BATCH = 32
ROW_BLOCK = 1024


def launch(
    kernel: triton.JITFunction, grid: tuple[int, ...], x: Tensor, *rest: object, **constants: int
) -> None:
    with torch.cuda.device_of(x):
        kernel[grid](x, *rest, **constants)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def tiling(tokens: int, matrix: Matrix, dtype: torch.dtype) -> dict[str, int]:
    """Few tokens get narrow, deep tiles, so that even a small matrix is read by every
    multiprocessor."""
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
    size_steps = (1, SMALL_BATCH, 128, 384, 1408)  # the last two change the tiles of experts

    def capture(self, run: Callable[[Ops], Tensor], device: torch.device) -> Callable[[], Tensor]:
        return record_graph(lambda: run(self), device)

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: NormWeights) -> Tensor:
        return self._norm(residual, delta, norm, pre_norm=True)

    def norm_add(self, residual: Tensor, delta: Tensor, norm: NormWeights) -> Tensor:
        return self._norm(residual, delta, norm, pre_norm=False)

    def products(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        check_rows(x)
        for matrix in matrices:
            matrix.check(x)
        out = x.new_empty(len(x), sum(matrix.rows for matrix in matrices))
        if (
            1 < len(matrices) <= 3
            and len(x) <= SMALL_BATCH
            and len({matrix.format for matrix in matrices}) == 1
        ):
            self._linear(x, matrices, out)
            return out
        for matrix, columns in zip(matrices, out.split([matrix.rows for matrix in matrices], 1)):
            if len(x) == 1 or matrix.data.dtype != x.dtype:
                self._linear(x, [matrix], columns)
            else:
                torch.mm(x, matrix.data.T, out=columns)
        return out

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        check_swiglu(x, gate, up)
        out = x.new_empty(len(x), gate.rows)
        is_bare = all(matrix.bias is None and not matrix.adapters for matrix in (gate, up))
        if len(x) <= SMALL_BATCH and gate.format == up.format and is_bare:
            self._linear(x, [gate, up], out, gated=True)
        else:
            grid = len(x), blocks(gate.rows, ROW_BLOCK)
            launch(
                gate_kernel, grid, self.linear(x, [gate, up]), out, WIDTH=gate.rows, BLOCK=ROW_BLOCK
            )
        return out

    def rotate_store(
        self, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, to: Destination
    ) -> Tensor:
        check_rotation(q, k, v, rotation, to)
        tokens, heads, size = q.shape
        out = q.new_empty(tokens, heads, size)
        q_norm, k_norm = rotation.norms or (NormWeights(q, 0), NormWeights(k, 0))
        launch(
            rotate_store_kernel, (tokens, heads + k.shape[1]),
            q, k, v, q.stride(0), k.stride(0), v.stride(0),
            rotation.angles, q_norm.weight, k_norm.weight, float(q_norm.eps), float(k_norm.eps),
            out, to.keys, to.values, to.slots, len(to.keys), *to.keys.stride()[:2],
            Q_HEADS=heads, SIZE=size, BLOCK=padded(size // 2), NORMED=rotation.norms is not None,
            ROTATED=rotation.pairing is not None,
            ADJACENT=rotation.pairing == Pairing.ADJACENT, num_warps=1,
        )  # fmt: skip
        return out

    def _norm(
        self, residual: Tensor, delta: Tensor | None, norm: NormWeights, pre_norm: bool
    ) -> Tensor:
        check_norm(residual, delta, norm)
        out, width = norm.weight.new_empty(residual.shape), residual.shape[1]
        launch(
            norm_kernel, (len(out),), residual, out if delta is None else delta,
            norm.weight, out, float(norm.eps),
            WIDTH=width, BLOCK=padded(width), HAS_DELTA=delta is not None, PRE_NORM=pre_norm,
            num_warps=min(max(padded(width) // 256, 1), 16),
        )  # fmt: skip
        return out

    def _linear(
        self, x: Tensor, matrices: Sequence[Matrix], out: Tensor, gated: bool = False
    ) -> None:
        tiles = tiling(len(x), matrices[0], x.dtype)
        row_blocks = sum(
            blocks(matrix.rows, tiles["BLOCK_N"])
            for matrix in (matrices[:1] if gated else matrices)
        )
        three = [*matrices, matrices[0], matrices[0]][:3]  # the grid never reaches the fillers
        launch(
            linear_kernel, (row_blocks, blocks(len(x), tiles["BLOCK_M"])), x, out, len(x),
            *(part for matrix in three for part in (*tensors_of(matrix), matrix.rows)),
            out.stride(0), GATED=gated, **tiles,
        )  # fmt: skip
