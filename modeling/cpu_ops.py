"""The fused ops on Numba kernels."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from .cpu_attention import MAX_HEAD_SIZE, QUERIES, attend, merge
from .cpu_kernels import PAIRINGS, add_norm, combine, norm_add, rotate_store, scatter_tokens, swiglu
from .cpu_launch import Constant, Kernel
from .cpu_matmul import JOB, ROW_BLOCK, TOKEN_BLOCK, arrange, matmul, packed_matmul, plan_experts, unpack
from .cpu_paging import prefetch
from .cpu_recorder import Recorder
from .cpu_simd import IS_AMD, LANES
from .cpu_tiles import is_paired
from .ops import Ops, chosen_experts
from .ops_checks import check_experts, check_norm, check_rotation, check_routing, check_rows, expect
from .spans import Spans
from .weights import ExpertBank, Heads, Matrix, Norm, Routing

# Waking a second thread pays from about this many elements.
THREAD_ELEMENTS = 16384


@cache
def torch_gemm(dtype: torch.dtype, packed: bool) -> tuple[float, torch.dtype]:
    """From how many tokens torch's GEMM beats our kernel on this processor, and in which dtype to run it.

    A rule, not a timing, so that the same input always rounds the same way.
    """
    cpu = torch.cpu.get_capabilities()
    if dtype == torch.bfloat16 and cpu.get("amx_bf16"):
        return 32 if packed else 16, dtype
    if dtype == torch.bfloat16 and (cpu.get("avx512_bf16") or cpu.get("bf16")) and torch.backends.mkldnn.is_available():
        return 48 if packed else 192, dtype
    if LANES == 16 and IS_AMD:  # where MKL leaves AVX-512 unused
        return float("inf"), dtype
    return 64, torch.float32


class CpuOps(Ops):
    """One instance serves one forward pass, on one thread."""

    name = "numba"

    def __init__(self, recording: bool = False) -> None:
        self.recorder = Recorder(recording)
        self.empty = self.recorder.empty
        self.counter = self.recorder.constant([0])

    def capture(self, run: Callable[[Ops], Tensor], device: torch.device) -> Callable[[], Tensor]:
        ops = CpuOps(recording=True)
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

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        check_norm(residual, delta, norm)
        out = self.empty(*residual.shape, dtype=norm.weight.dtype)
        addend = out if delta is None else delta
        self._by_row(add_norm, out, residual, addend, delta is not None, norm.weight, float(norm.eps))
        return out

    def norm_add(self, residual: Tensor, delta: Tensor, norm: Norm) -> Tensor:
        check_norm(residual, delta, norm)
        out = self.empty(*delta.shape, dtype=delta.dtype)
        self._by_row(norm_add, out, residual, delta, norm.weight, float(norm.eps))
        return out

    def linear(self, x: Tensor, matrices: Sequence[Matrix], dtype: torch.dtype | None = None) -> Tensor:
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
            self._matmul(x, like, table[1:], table, out)
        return out

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        if gate.rows != up.rows:
            raise ValueError(f"the gate projection has {gate.rows} rows but the up projection {up.rows}")
        return self._gate(self.linear(x, [gate, up]))

    def rotate_store(
        self, qkv: Tensor, heads: Heads, rotation: Tensor, keys: Tensor, values: Tensor, slots: Tensor
    ) -> Tensor:
        check_rotation(qkv, heads, rotation, keys, values, slots)
        out = self.empty(len(qkv), heads.queries, heads.size, dtype=qkv.dtype)
        q_norm, k_norm = heads.q_norm or Norm(qkv, 0), heads.k_norm or Norm(qkv, 0)
        self._launch(
            rotate_store, len(qkv), THREAD_ELEMENTS // qkv.shape[1], qkv, rotation,
            Constant(PAIRINGS[heads.rope]), Constant(heads.q_norm is not None),
            q_norm.weight, float(q_norm.eps), k_norm.weight, float(k_norm.eps), out,
            keys, values, slots, len(keys), *keys.stride()[:2], heads.queries, heads.keys, _head_size(heads.size),
        )  # fmt: skip
        return out

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
        spans.check(q, keys, values)
        expect(q, q.shape, q)
        (tokens, heads, size), kv_heads = q.shape, keys.shape[1]
        group, tables, workers = heads // kv_heads, spans.on(q.device), torch.get_num_threads()
        tasks = [
            (span, first, min(QUERIES, queries * group - first))
            for span, queries in enumerate(spans.queries)
            for first in reversed(range(0, queries * group, QUERIES))  # longest first
        ]
        splits = -(-workers // (len(tasks) * kv_heads))
        parts = self.empty(tokens * heads * splits, size + 2, dtype=torch.float32)
        out = self.empty(*q.shape, dtype=q.dtype)
        self._launch(
            attend, workers, 1, self.counter, workers, self.recorder.constant([n for task in tasks for n in task]),
            len(tasks), splits, q, keys, values, parts, tables.query_offsets, tables.starts, tables.lengths,
            spans.window or len(keys), kv_heads, group, *keys.stride()[:2], _head_size(size),
        )  # fmt: skip
        self._launch(merge, tokens * heads, THREAD_ELEMENTS // size, parts, splits, size, out)
        return out

    def route(self, x: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        check_routing(x, routing)
        logits = self.linear(x, [Matrix(routing.weight)], torch.float32)
        chosen = self.empty(len(x), routing.top_k, dtype=torch.int64)
        weights = self.empty(len(x), routing.top_k, dtype=torch.float32)

        def choose() -> None:
            # Adding the large bias makes exact ties common, and only torch's own top-k breaks them as stock does.
            chosen[:], weights[:] = chosen_experts(logits, routing.bias.add, routing.top_k, routing.norm_min)

        self.recorder.run(choose)
        return chosen, weights

    def experts(self, x: Tensor, chosen: Tensor, weights: Tensor, bank: ExpertBank, shared: Tensor | None) -> Tensor:
        check_experts(x, chosen, weights, bank, shared)
        (gate, _, down), count = bank.experts[0], len(bank.experts)
        pairs, top_k, width = chosen.numel(), chosen.shape[1], x.shape[1]
        if bank.mapped:
            self.recorder.run(lambda: prefetch(m.data for i in chosen.unique().tolist() for m in bank.experts[i]))
        places, job_counts = self.empty(pairs, dtype=torch.int64), self.empty(2, dtype=torch.int64)
        jobs = self.empty(3 * count * JOB, dtype=torch.int64)
        up_jobs, down_jobs = jobs.split(2 * count * JOB)
        self._launch(
            plan_experts, 1, 1, chosen, pairs, bank.addresses, count, places, up_jobs, down_jobs, job_counts,
            gate.rows, width,
        )  # fmt: skip
        rows = self.empty(pairs, width, dtype=x.dtype)
        self._by_row(scatter_tokens, rows, x, places, top_k)
        gate_up = self.empty(pairs, 2 * gate.rows, dtype=x.dtype)
        self._matmul(rows, gate, up_jobs, job_counts, gate_up)
        self._matmul(self._gate(gate_up), down, down_jobs, job_counts[1:], rows)
        out, sums = self.empty(*x.shape, dtype=x.dtype), self.empty(*x.shape, dtype=torch.float32)
        self._by_row(
            combine, out, rows, places, weights, top_k, x if shared is None else shared, shared is not None, sums
        )
        return out

    def _launch(self, kernel: Kernel, tasks: int, grain: int, *arguments: Tensor | float) -> None:
        self.recorder.run(kernel.bind(tasks, max(grain, 1), *arguments))

    def _by_row(self, kernel: Kernel, out: Tensor, *arguments: Tensor | float) -> None:
        self._launch(kernel, len(out), THREAD_ELEMENTS // out.shape[1], *arguments, out, out.shape[1])

    def _gate(self, gate_up: Tensor) -> Tensor:
        out = self.empty(len(gate_up), gate_up.shape[1] // 2, dtype=gate_up.dtype)
        self._by_row(swiglu, out, gate_up)
        return out

    def _matmul(self, x: Tensor, like: Matrix, jobs: Tensor, job_count: Tensor, out: Tensor) -> None:
        """Run `jobs`, whose matrices all have the format of `like`."""
        workers, depth = torch.get_num_threads(), like.data.shape[1]
        # Long runs of rows stream best, but each thread needs a few, and many tokens need them to stay in cache.
        step = min(max(like.rows // (2 * workers), 32), ROW_BLOCK if len(x) <= TOKEN_BLOCK else 128) // 32 * 32
        common = workers, 1, self.counter, workers, jobs, job_count, step, like.data
        if like.scales is None:
            self._launch(matmul, *common, x, depth, out, out.shape[1], like.data.element_size())
            return
        bits, paired = Constant(like.bits), Constant(is_paired(like.bits, x.dtype == torch.bfloat16))
        stride = -(-depth // LANES) * LANES * (32 // bits // (1 + paired) + 1)
        arranged = self.empty(len(x), stride, dtype=torch.float32)
        pairs = arranged.view(torch.bfloat16)
        self._launch(arrange, len(x), THREAD_ELEMENTS // x.shape[1], x, depth, arranged, pairs, stride, bits, paired)
        groups = like.scales.shape[1]
        self._launch(
            packed_matmul, *common, arranged, depth, out, out.shape[1],
            like.scales, groups, stride, bits, Constant(depth // groups if groups > 1 else 0), paired,
        )  # fmt: skip

    def _gemm(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        dtype = torch_gemm(x.dtype, bool(matrix.bits))[1]
        inputs = x if x.dtype == dtype else self.torch_op(x.to, dtype)
        tiles = matrix.tiles(dtype)
        for tile, columns in zip(tiles, out.split([tile.rows for tile in tiles], 1)):
            self._gemm_tile(inputs, tile, columns)

    def _gemm_tile(self, x: Tensor, tile: Matrix, out: Tensor) -> None:
        weight = tile.data if tile.data.dtype == x.dtype else self.empty(tile.rows, tile.columns, dtype=x.dtype)
        if tile.scales is not None:
            words, groups = tile.data.shape[1], tile.scales.shape[1]
            self._launch(unpack, tile.rows, 16, tile.data, tile.scales, weight, words, groups, Constant(tile.bits))
        elif weight is not tile.data:
            self.recorder.run(lambda: weight.copy_(tile.data))
        if out.dtype == x.dtype:
            self.recorder.run(lambda: torch.mm(x, weight.T, out=out))
        else:
            self.recorder.run(lambda: out.copy_(x @ weight.T))


def _head_size(size: int) -> Constant:
    if size > MAX_HEAD_SIZE:
        raise ValueError(f"the CPU kernels take heads of up to {MAX_HEAD_SIZE} channels, not {size}")
    return Constant(size)
