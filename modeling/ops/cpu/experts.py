"""Routing and mixing experts on Numba kernels."""

import torch
from numba import float32, int64
from torch import Tensor

from ..experts import ExpertBank, ExpertOps, RouterWeights, chosen_experts
from ..weights import Matrix, OwedNorm
from .launch import Kernel, Pointer
from .matmul import COLUMN, COUNT, DATA, FIRST, HEIGHT, JOB, SCALES
from .ops import CpuOps
from .paging import read_ahead
from .simd import at, load, store

Jobs = tuple[Tensor, Tensor]  # and their number


class CpuExpertOps(ExpertOps):
    ops: CpuOps

    def route(
        self, x: Tensor, router: RouterWeights, owed: OwedNorm | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if owed:
            self.ops.settle(owed)
        router.check(x)
        matrix = Matrix(router.weight, adapters=router.adapters)
        logits = self.ops.products(x, [matrix], torch.float32)
        if matrix.adapters:
            self.ops.add_adapters(x, [matrix], logits)
        weights = self.ops.empty(len(x), router.top_k, dtype=torch.float32)
        chosen = self.ops.empty(len(x), router.top_k, dtype=torch.int64)

        def choose() -> None:
            # Adding the large bias makes exact ties common, and only torch's own top-k breaks them
            # as stock does.
            weights[:], chosen[:] = chosen_experts(
                logits, router.bias.add, router.top_k, router.norm_min
            )

        self.ops.recorder.run(choose)
        return logits, weights, chosen

    def mix(
        self, x: Tensor, chosen: Tensor, weights: Tensor, bank: ExpertBank, shared: Tensor | None
    ) -> Tensor:
        bank.check(x, chosen, weights, shared)
        ops, count = self.ops, len(bank.experts)
        gate, _, down = bank.experts[0]
        pairs, top_k, width = chosen.numel(), chosen.shape[1], x.shape[1]
        if bank.mapped:
            ops.recorder.run(
                lambda: read_ahead(
                    m.data for i in chosen.unique().tolist() for m in bank.experts[i]
                )
            )

        places = ops.empty(pairs, dtype=torch.int64)

        def plan(operands: Tensor) -> tuple[Jobs, Jobs]:
            counts = ops.empty(2, dtype=torch.int64)
            jobs = ops.empty(3 * count * JOB, dtype=torch.int64).split(2 * count * JOB)
            sizes = gate.rows, width
            ops.launch(
                plan_experts, 1, 1, chosen, pairs, operands, count, places, *jobs, counts, *sizes
            )
            return (jobs[0], counts), (jobs[1], counts[1:])

        products, ranks = plan(bank.addresses), bank.ranks
        adapters = plan(ranks.spans) if ranks else products
        rows = ops.empty(pairs, width, dtype=x.dtype)
        gate_up = ops.empty(pairs, 2 * gate.rows, dtype=x.dtype)
        ops.by_row(scatter_tokens, rows, x, places, top_k)
        ops.run_jobs(rows, gate, *products[0], gate_up, pairs // count)
        if ranks:
            ops.run_adapter_jobs(rows, ranks, *adapters[0], gate_up)
        inner = ops.gated(gate_up)
        ops.run_jobs(inner, down, *products[1], rows, pairs // count)
        if ranks:
            ops.run_adapter_jobs(inner, ranks, *adapters[1], rows)

        out = ops.empty(*x.shape, dtype=x.dtype)
        sums = ops.empty(*x.shape, dtype=torch.float32)
        addend = x if shared is None else shared
        ops.by_row(combine, out, rows, places, weights, top_k, addend, shared is not None, sums)
        return out


@Kernel
def plan_experts(begin: int, end: int, arguments: Pointer) -> None:
    """Sort the (token, expert) pairs by expert, and write the jobs of both products of every expert
    in use."""
    chosen, pairs, addresses, experts, places, up_jobs, down_jobs, job_counts, inner, width = (
        arguments[0]
    )
    place = used = 0
    for expert in range(experts):
        first = place
        for pair in range(pairs):
            if chosen[pair] == expert:
                places[pair] = place
                place += 1
        if place == first:
            continue
        for matrix in range(3):
            job = (
                at(down_jobs, used * JOB) if matrix == 2 else at(up_jobs, (2 * used + matrix) * JOB)
            )
            job[DATA], job[SCALES] = (
                addresses[expert * 6 + matrix * 2],
                addresses[expert * 6 + matrix * 2 + 1],
            )
            job[HEIGHT], job[COLUMN] = (width, int64(0)) if matrix == 2 else (inner, matrix * inner)
            job[FIRST], job[COUNT] = first, place - first
        used += 1
    job_counts[0], job_counts[1] = 2 * used, used
    for pair in range(pairs):
        if not 0 <= chosen[pair] < experts:
            places[pair] = -1


@Kernel
def scatter_tokens(begin: int, end: int, arguments: Pointer) -> None:
    """Copy each token to the place of each of its experts."""
    x, places, top_k, out, width = arguments[0]
    for pair in range(begin, end):
        if places[pair] >= 0:
            source, target = at(x, pair // top_k * width), at(out, places[pair] * width)
            for i in range(width):
                target[i] = source[i]


@Kernel
def combine(begin: int, end: int, arguments: Pointer) -> None:
    """Each token's weighted expert outputs, on top of the shared experts'."""
    outputs, places, weights, top_k, shared, has_shared, sums, out, width = arguments[0]
    for token in range(begin, end):
        total = at(sums, token * width)
        for i in range(width):
            total[i] = load(shared, token * width + i) if has_shared else float32(0)
        for pair in range(token * top_k, (token + 1) * top_k):
            if places[pair] >= 0:
                output, weight = at(outputs, places[pair] * width), weights[pair]
                for i in range(width):
                    total[i] += weight * load(output, i)
        for i in range(width):
            store(out, token * width + i, total[i])
