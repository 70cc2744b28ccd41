"""The fused ops on Numba kernels."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..plain import Ops
from ..ranks import Ranks
from ..shapes import check_norm, check_rotation, check_rows, check_swiglu, expect
from ..spans import Spans
from ..weights import Destination, Matrix, NormWeights, Pairing, Rotation
from .adapters import project_down, project_up
from .attention import MAX_HEAD_SIZE, QUERIES, attend, merge
from .kernels import ADJACENT, HALVES, UNROTATED, add_norm, norm_add, rotate_store, silu_product
from .launch import Constant, Kernel
from .matmul import JOB, TOKEN_BLOCK, matmul, run_length, split
from .packed import Chunks, packed_matmul, round_inputs, unpack
from .packed_panels import (
    BLOCK,
    PANEL_BLOCKS,
    PANEL_INPUTS,
    TILE_TOKENS,
    panel_matmul,
    round_blocks,
)
from .prefill import TASK_QUERIES, TILE_HEIGHT, attend_many, workspace_sizes
from .recorder import Recorder
from .simd import HAS_AVX2, HAS_BF16_DOT, IS_AMD, LANES

PAIRINGS = {None: UNROTATED, Pairing.HALVES: HALVES, Pairing.ADJACENT: ADJACENT}
# Waking a second thread pays from about this many elements.
THREAD_ELEMENTS = 16384
# Up to this many tokens of a row give the same bits in one pass as they do one by one.
FEW_TOKENS = 16
# From so many tokens on, it pays to unpack a panel of a matrix before multiplying.
PANELS_FROM = FEW_TOKENS + 1


@cache
def torch_gemm(dtype: torch.dtype, packed: bool) -> tuple[float, torch.dtype]:
    """From how many tokens torch's GEMM beats our kernel on this processor, and in which dtype to
    run it.

    A rule, not a timing, so that the same input always rounds the same way.
    """
    cpu = torch.cpu.get_capabilities()
    if dtype == torch.bfloat16 and HAS_BF16_DOT and cpu.get("amx_bf16"):
        return 32 if packed else 16, dtype
    if packed and HAS_AVX2 and dtype != torch.float32:  # integers do twice as much at a time
        return float("inf"), dtype
    has_dots = HAS_BF16_DOT or cpu.get("bf16")  # the latter on Arm
    if dtype == torch.bfloat16 and has_dots and torch.backends.mkldnn.is_available():
        return 128, dtype
    # On AMD, MKL leaves AVX-512 unused, and with AVX2 loses more time widening than it gains.
    if IS_AMD and (LANES == 16 or (dtype == torch.bfloat16 and not packed)):
        return float("inf"), dtype
    return 64, torch.float32


class Attending(NamedTuple):
    q: Tensor
    keys: Tensor
    values: Tensor
    spans: Spans
    scale: float
    layout: tuple[Tensor | int, ...]  # as both kernels take it

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.keys.shape[1]

    def tasks(self, size: int, are_few: bool) -> list[int]:
        """For each, its span, and the first and the number of its (token, head) pairs."""
        return [
            number
            for span, queries in enumerate(self.spans.queries)
            if (queries <= FEW_TOKENS) == are_few
            for first in reversed(range(0, queries * self.group, size))  # the longest first
            for number in (span, first, min(size, queries * self.group - first))
        ]


class CpuOps(Ops):
    """One instance serves one forward pass, on one thread."""

    name = "numba"
    spare_bytes = 64 << 20
    size_steps = (1, FEW_TOKENS, 63, 127)

    def __init__(self, recording: bool = False) -> None:
        self.recorder = Recorder(recording)
        self.empty = self.recorder.empty
        self.counter = self.recorder.constant([0])

    @staticmethod
    def tokens_alike(dtype: torch.dtype) -> int:
        gemm_starts = min(torch_gemm(dtype, packed)[0] for packed in (False, True))
        return int(min(FEW_TOKENS, gemm_starts - 1))

    def recording_twin(self) -> "CpuOps":
        return CpuOps(recording=True)

    def capture(self, run: Callable[[Ops], Tensor], device: torch.device) -> Callable[[], Tensor]:
        ops = self.recording_twin()
        result = run(ops)

        def replay() -> Tensor:
            ops.recorder.replay()
            return result

        return replay

    def torch_op(self, op: Callable[..., Tensor], *inputs: object) -> Tensor:
        out = op(*inputs)
        if self.recorder.recording:
            self.recorder.run(lambda: out.copy_(op(*inputs)))
        return out

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: NormWeights) -> Tensor:
        check_norm(residual, delta, norm)
        out = self.empty(*residual.shape, dtype=norm.weight.dtype)
        addend = out if delta is None else delta
        self.by_row(
            add_norm, out, residual, addend, delta is not None, norm.weight, float(norm.eps)
        )
        return out

    def norm_add(self, residual: Tensor, delta: Tensor, norm: NormWeights) -> Tensor:
        check_norm(residual, delta, norm)
        out = self.empty(*delta.shape, dtype=delta.dtype)
        self.by_row(norm_add, out, residual, delta, norm.weight, float(norm.eps))
        return out

    def products(
        self, x: Tensor, matrices: Sequence[Matrix], dtype: torch.dtype | None = None
    ) -> Tensor:
        check_rows(x)
        columns = [0, *accumulate(matrix.rows for matrix in matrices)]
        out = self.empty(len(x), columns[-1], dtype=dtype or x.dtype)
        jobs: dict[object, tuple[Matrix, list[int]]] = {}
        for matrix, column in zip(matrices, columns):
            matrix.check(x)
            if dtype is None and len(x) >= torch_gemm(x.dtype, bool(matrix.bits))[0]:
                self._gemm(x, matrix, out[:, column : column + matrix.rows])
            else:
                jobs.setdefault(matrix.format, (matrix, []))[1].extend(
                    (*matrix.addresses, matrix.rows, 0, len(x), column)
                )
        for like, numbers in jobs.values():
            table = self.recorder.constant([len(numbers) // JOB, *numbers])
            self.run_jobs(x, like, table[1:], table, out, len(x))
        return out

    def add_adapters(self, x: Tensor, matrices: Sequence[Matrix], out: Tensor) -> None:
        ranks, jobs, column = Ranks.of([matrices]), list[int](), 0
        for matrix, (first, count) in zip(matrices, ranks.spans[0].tolist()):
            jobs += first, count, matrix.rows, 0, len(x), column
            column += matrix.rows
        table = self.recorder.constant([len(matrices), *jobs])
        self.run_adapter_jobs(x, ranks, table[1:], table, out)

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        check_swiglu(x, gate, up)
        return self.gated(self.linear(x, [gate, up]))

    def rotate_store(
        self, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, to: Destination
    ) -> Tensor:
        check_rotation(q, k, v, rotation, to)
        tokens, heads, size = q.shape
        out = self.empty(tokens, heads, size, dtype=q.dtype)
        q_norm, k_norm = rotation.norms or (NormWeights(q, 0), NormWeights(k, 0))
        self.launch(
            rotate_store, tokens, THREAD_ELEMENTS // (heads * size),
            q, q.stride(0), k, k.stride(0), v, v.stride(0),
            heads, k.shape[1], _head_size(size), out,
            rotation.angles, Constant(PAIRINGS[rotation.pairing]),
            Constant(rotation.norms is not None),
            q_norm.weight, float(q_norm.eps), k_norm.weight, float(k_norm.eps),
            to.keys, to.values, to.slots, len(to.keys), *to.keys.stride()[:2],
        )  # fmt: skip
        return out

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans, scale: float) -> Tensor:
        spans.check(q, keys, values)
        expect(q, q.shape, q)
        out, tables = self.empty(*q.shape, dtype=q.dtype), spans.on(q.device)
        layout: tuple[Tensor | int, ...] = (
            tables.query_offsets, tables.starts, tables.lengths, *spans.paging,
            min(spans.window or len(keys), len(keys)), keys.shape[1], q.shape[1] // keys.shape[1],
            *keys.stride()[:2], _head_size(q.shape[2]),
        )  # fmt: skip
        inputs = Attending(q, keys, values, spans, float(scale), layout)
        if min(spans.queries) <= FEW_TOKENS:
            self._attend_few(inputs, out)
        if max(spans.queries) > FEW_TOKENS:
            self._attend_many(inputs, out)
        return out

    def _attend_few(self, inputs: Attending, out: Tensor) -> None:
        q, keys, values, spans, scale, layout = inputs
        (tokens, heads, size), workers = q.shape, torch.get_num_threads()
        splits, size_of_task = -(-workers // (len(spans.queries) * keys.shape[1])), QUERIES
        if spans.window or splits > 1:
            # Tokens that share a task would then cut their keys into blocks at other places.
            size_of_task = max(n for n in range(1, QUERIES + 1) if inputs.group % n == 0)
        tasks = self.recorder.constant(inputs.tasks(size_of_task, are_few=True))
        parts = self.empty(tokens * heads * splits, size + 2, dtype=torch.float32)
        self.launch(
            attend, workers, 1, self.counter, workers, tasks, len(tasks) // 3,
            splits, q, keys, values, parts, *layout, scale,
        )  # fmt: skip
        self.launch(merge, tokens * heads, THREAD_ELEMENTS // size, parts, splits, size, out)

    def _attend_many(self, inputs: Attending, out: Tensor) -> None:
        q, keys, values, _, scale, layout = inputs
        size, workers = q.shape[2], torch.get_num_threads()
        in_pairs = HAS_BF16_DOT and q.dtype == torch.bfloat16 and size % 2 == 0
        operands_size, floats_size = workspace_sizes(size)
        operands = self.empty(workers, operands_size, dtype=q.dtype if in_pairs else torch.float32)
        floats = self.empty(workers, floats_size, dtype=torch.float32)
        tasks = self.recorder.constant(inputs.tasks(TASK_QUERIES, are_few=False))
        self.launch(
            attend_many, workers, 1, self.counter, workers, tasks, len(tasks) // 3,
            q, keys, values, out, *layout, Constant(size % TILE_HEIGHT), scale,
            operands, operands_size, floats, floats_size, Constant(1 + in_pairs),
        )  # fmt: skip

    def launch(self, kernel: Kernel, tasks: int, grain: int, *arguments: Tensor | float) -> None:
        self.recorder.launch(kernel.bind(tasks, max(grain, 1), *arguments))

    def by_row(self, kernel: Kernel, out: Tensor, *arguments: Tensor | float) -> None:
        self.launch(
            kernel, len(out), THREAD_ELEMENTS // out.shape[1], *arguments, out, out.shape[1]
        )

    def gated(self, gate_up: Tensor) -> Tensor:
        out = self.empty(len(gate_up), gate_up.shape[1] // 2, dtype=gate_up.dtype)
        self.by_row(silu_product, out, gate_up)
        return out

    def run_jobs(
        self, x: Tensor, like: Matrix, jobs: Tensor, job_count: Tensor, out: Tensor, tokens: int
    ) -> None:
        """Run `jobs`, whose matrices all have the format of `like`, for about `tokens` each."""
        workers, depth = torch.get_num_threads(), like.data.shape[1]
        step = run_length(like.rows, workers, 32)
        if len(x) > TOKEN_BLOCK:  # the rows must stay in cache for the next tokens
            step = min(step, 128)
        common = workers, 1, self.counter, workers, jobs, job_count, step, like.data
        sizes = depth, out, out.shape[1]
        if like.scales is None:
            x = self._split(x) if like.data.dtype == torch.bfloat16 else x
            self.launch(matmul, *common, x, *sizes, like.data.element_size())
            return
        is_short = x.dtype == out.dtype != torch.float32
        if tokens >= PANELS_FROM and is_short and like.group % BLOCK == 0:
            kernel, (inputs, *layout) = panel_matmul, self._in_blocks(x, like)
        else:
            kernel, (inputs, *layout) = packed_matmul, self._in_chunks(x, like)
        self.launch(kernel, *common, inputs, *sizes, like.scales, like.groups, *layout)

    def _split(self, x: Tensor) -> Tensor:
        if not (x.dtype == torch.bfloat16 and LANES == 8 and len(x) > 1 and x.shape[1] % 16 == 0):
            return x
        wide = self.empty(*x.shape, dtype=torch.int32)
        self.launch(split, x.numel() // 16, THREAD_ELEMENTS, x, wide)
        return wide

    def _in_chunks(self, x: Tensor, like: Matrix) -> tuple[Tensor | int, ...]:
        """The inputs as `packed_matmul` takes them, and their layout."""
        words, is_wide = like.data.shape[1], x.dtype == torch.float32
        chunks = Chunks.of(like.bits, words, like.groups, like.has_zeros, is_wide)
        inputs = self.empty(len(x), chunks.input_words(words), dtype=torch.int32)
        self.launch(
            round_inputs, len(x), THREAD_ELEMENTS // x.shape[1], x, x.shape[1], inputs,
            inputs.shape[1], chunks.passes * chunks.pass_words, *chunks.constants,
        )  # fmt: skip
        return inputs, inputs.shape[1], *chunks.constants

    def _in_blocks(self, x: Tensor, like: Matrix) -> tuple[Tensor | int, ...]:
        """The same for `panel_matmul`, whose tiles may reach past the last token."""
        panels = -(-x.shape[1] // (PANEL_BLOCKS * BLOCK))
        inputs = self.empty(panels, len(x) + TILE_TOKENS, PANEL_INPUTS, dtype=torch.int32)
        layout = inputs, inputs.stride(0), Constant(like.bits)
        self.launch(round_blocks, len(x), THREAD_ELEMENTS // x.shape[1], x, x.shape[1], *layout)
        return *layout, Constant(like.has_zeros)

    def run_adapter_jobs(
        self, x: Tensor, ranks: Ranks, jobs: Tensor, job_count: Tensor, out: Tensor
    ) -> None:
        self.recorder.keep(ranks)
        inner = self.empty(len(x), ranks.most, dtype=torch.float32)
        workers = torch.get_num_threads()
        common = workers, 1, workers, jobs, job_count, ranks.table, ranks.like, inner, ranks.most
        self.launch(project_down, *common, x, x.shape[1], ranks.scales)
        self.launch(project_up, *common, out, out.shape[1])

    def _gemm(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        dtype = torch_gemm(x.dtype, bool(matrix.bits))[1]
        inputs = x if x.dtype == dtype else self.torch_op(x.to, dtype)
        tiles = matrix.tiles(dtype)
        for tile, columns in zip(tiles, out.split([tile.rows for tile in tiles], 1)):
            self._gemm_tile(inputs, tile, columns)

    def _gemm_tile(self, x: Tensor, tile: Matrix, out: Tensor) -> None:
        weight = (
            tile.data
            if tile.data.dtype == x.dtype
            else self.empty(tile.rows, tile.columns, dtype=x.dtype)
        )
        if tile.scales is not None:
            self.launch(
                unpack, tile.rows, 16, tile.data, tile.scales, weight, tile.data.shape[1],
                tile.groups, Constant(tile.bits), Constant(tile.has_zeros),
            )  # fmt: skip
        elif weight is not tile.data:
            self.recorder.run(lambda: weight.copy_(tile.data))
        if out.dtype == x.dtype:
            self.recorder.run(lambda: torch.mm(x, weight.T, out=out))
        else:
            self.recorder.run(lambda: out.copy_(x @ weight.T))


def _head_size(size: int) -> Constant:
    if size > MAX_HEAD_SIZE:
        raise ValueError(
            f"the CPU kernels take heads of up to {MAX_HEAD_SIZE} channels, not {size}"
        )
    return Constant(size)
