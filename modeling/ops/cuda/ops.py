"""The fused ops on Triton kernels. Nothing here reads a value back from the device."""

from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from ..plain import Ops
from ..shapes import check_norm, check_rotation, check_rows, check_swiglu, expect
from ..weights import Destination, Matrix, NormWeights, OwedNorm, Pairing, Rotation
from .graph import record_graph
from .kernels import gate_kernel, norm_kernel, rotate_store_kernel
from .matmul import FIRST_NORM, NO_NORM, NORM_OF_SUM, SUM_OF_NORM, linear_kernel
from .tuned import TUNED, Tile, TileKey

# Up to this many tokens a step is bound by launches and by reading the weights. Beyond it cuBLAS is
# better.
SMALL_BATCH = 32
ROW_BLOCK = 1024
# Left to itself, the assembler would spill a few registers to reach a rounder number of them.
NO_SPILLS = {"maxnreg": 255}


def launch(
    kernel: triton.JITFunction, grid: tuple[int, ...], x: Tensor, *rest: object, **constants: int
) -> None:
    with torch.cuda.device_of(x):
        kernel[grid](x, *rest, **constants)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def tile_key(tokens: int, matrices: Sequence[Matrix]) -> TileKey:
    first, device = matrices[0], matrices[0].data.device
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    if tokens <= SMALL_BATCH:
        block = 1 if tokens == 1 else max(padded(tokens), 16)
    else:
        block = 64 if tokens <= 128 or first.bits else 128
    rows = sum(matrix.rows for matrix in matrices)
    return TileKey(capability, block, rows, first.columns, first.bits)


def tile_for(key: TileKey) -> Tile:
    """Few tokens get narrow, deep tiles, so that every multiprocessor reads even a small matrix."""
    defaults = {
        1: Tile(4, 512),
        16: Tile(16, 128 if key.bits else 256),
        32: Tile(16, 128),
        64: Tile(64, 64),
        128: Tile(64, 64, warps=8),
    }
    return TUNED.get(key, defaults[key.tokens])


def tiling(tokens: int, matrices: Sequence[Matrix], dtype: torch.dtype) -> dict[str, int]:
    """The constants of one launch over `matrices`, which share a format."""
    key, matrix = tile_key(tokens, matrices), matrices[0]
    if dtype == torch.float32 and tokens > 1:
        block, tile = 16, Tile(32, 32)
    else:
        block, tile = key.tokens, tile_for(key)
    shape = {
        "K": matrix.columns,
        "BITS": matrix.bits,
        "GROUP": matrix.group,
        "ZEROS": matrix.has_zeros,
    }
    sizes = {"BLOCK_M": block, "BLOCK_N": tile.rows, "BLOCK_K": tile.columns}
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return shape | sizes | options | (NO_SPILLS if block > 1 else {})


def norm_arguments(x: Tensor, owed: OwedNorm | None) -> tuple[tuple[Tensor | float, ...], int]:
    """As `products` takes them."""
    if owed is None:
        return (x, x, x, x, 0.0), NO_NORM.value
    total, delta, new_total, _, norm, is_pre_norm = owed
    check_norm(total, delta, norm)
    expect(x, (1, total.shape[1]), norm.weight)
    expect(new_total, x.shape, total)
    kind = FIRST_NORM if delta is None else NORM_OF_SUM if is_pre_norm else SUM_OF_NORM
    return (
        total,
        x if delta is None else delta,
        new_total,
        norm.weight,
        float(norm.eps),
    ), kind.value


def tensors_of(matrix: Matrix) -> tuple[Tensor, Tensor]:
    return matrix.data, matrix.data if matrix.scales is None else matrix.scales


class CudaOps(Ops):
    name = "triton"
    spare_bytes = 1 << 30
    prefill_chunk = 8192
    is_asynchronous = folds_norms = True
    size_steps = (1, SMALL_BATCH, 128, 384, 1408)  # the last two change the tiles of experts

    def __init__(self) -> None:
        self.counters: dict[torch.device, Tensor] = {}

    def counter(self, like: Tensor) -> Tensor:
        """A zero for each token, with which a launch's programs find out which ends last."""
        if like.device not in self.counters:
            self.counters[like.device] = like.new_zeros(SMALL_BATCH, dtype=torch.int32)
        return self.counters[like.device]

    def capture(self, run: Callable[[Ops], Tensor], device: torch.device) -> Callable[[], Tensor]:
        return record_graph(lambda: run(CudaOps()), device)  # a graph has counters of its own

    def normed_products(self, owed: OwedNorm, matrices: Sequence[Matrix], is_gated: bool) -> Tensor:
        x, is_alike = owed.out, len({matrix.format for matrix in matrices}) == 1
        if not (
            len(x) == 1 and len(matrices) <= 3 and is_alike and all(m.is_bare for m in matrices)
        ):
            return super().normed_products(owed, matrices, is_gated)
        if is_gated:
            check_swiglu(x, *matrices)
        for matrix in matrices:
            matrix.check(x)
        out = x.new_empty(1, matrices[0].rows if is_gated else sum(m.rows for m in matrices))
        self._linear(x, matrices, out, is_gated, owed)
        return out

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
        if len(x) <= SMALL_BATCH and gate.format == up.format and gate.is_bare and up.is_bare:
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
        self,
        x: Tensor,
        matrices: Sequence[Matrix],
        out: Tensor,
        gated: bool = False,
        owed: OwedNorm | None = None,
    ) -> None:
        tiles = tiling(len(x), matrices, x.dtype)
        row_blocks = sum(
            blocks(matrix.rows, tiles["BLOCK_N"])
            for matrix in (matrices[:1] if gated else matrices)
        )
        three = [*matrices, matrices[0], matrices[0]][:3]  # the grid never reaches the fillers
        norm, kind = norm_arguments(x, owed)
        launch(
            linear_kernel, (row_blocks, blocks(len(x), tiles["BLOCK_M"])), x, out, len(x),
            *(part for matrix in three for part in (*tensors_of(matrix), matrix.rows)),
            out.stride(0), *norm, GATED=gated, NORM=kind, **tiles,
        )  # fmt: skip
