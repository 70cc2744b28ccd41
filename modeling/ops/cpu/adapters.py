"""Adds the adapters' products to those of their matrices. Each thread takes a share of every job.

The jobs are those of `matmul`, but begin with a span of `Ranks` in place of two addresses.
"""

from numba import float32

from ..ranks import DOWN, RANK, UP, UP_STRIDE
from .launch import Kernel, Pointer
from .matmul import COLUMN, COUNT, FIRST, HEIGHT, JOB
from .simd import at, load, pointer_to, scratch, store

UP_ROWS, UP_RANKS = 64, 256
UP_TILE = UP_ROWS * UP_RANKS


@Kernel
def project_down(begin: int, end: int, arguments: Pointer) -> None:
    workers, jobs, job_count, table, like, inner, width, x, depth, scales = arguments[0]
    for index in range(job_count[0]):
        job = at(jobs, index * JOB)
        first, last = job[0] + job[1] * begin // workers, job[0] + job[1] * end // workers
        for token in range(job[FIRST], job[FIRST] + job[COUNT]):
            inputs = at(x, token * depth)
            for rank in range(first, last):
                row, total = pointer_to(like, table[rank * RANK + DOWN]), float32(0)
                for i in range(depth):
                    total += load(row, i) * load(inputs, i)
                # A token meets at most `width` ranks, and they are neighbours.
                inner[token * width + rank % width] = total * scales[rank]


@Kernel
def project_up(begin: int, end: int, arguments: Pointer) -> None:
    workers, jobs, job_count, table, like, inner, width, out, out_stride = arguments[0]
    tile, sums = scratch(UP_TILE), scratch(UP_ROWS)
    for index in range(job_count[0]):
        job = at(jobs, index * JOB)
        bottom = job[HEIGHT] * end // workers
        for top in range(job[HEIGHT] * begin // workers, bottom, UP_ROWS):
            rows = min(UP_ROWS, bottom - top)
            for first in range(job[0], job[0] + job[1], UP_RANKS):
                ranks, offset = min(UP_RANKS, job[0] + job[1] - first), first % width
                for k in range(ranks):
                    rank = at(table, (first + k) * RANK)
                    column, stride = pointer_to(like, rank[UP]), rank[UP_STRIDE]
                    for i in range(UP_ROWS):
                        tile[k * UP_ROWS + i] = load(column, (top + min(i, rows - 1)) * stride)
                for token in range(job[FIRST], job[FIRST] + job[COUNT]):
                    for i in range(UP_ROWS):
                        sums[i] = 0
                    for k in range(ranks):
                        place = offset + k if offset + k < width else offset + k - width
                        factor = inner[token * width + place]
                        for i in range(UP_ROWS):
                            sums[i] += factor * tile[k * UP_ROWS + i]
                    target = at(out, token * out_stride + job[COLUMN] + top)
                    for i in range(rows):
                        store(target, i, load(target, i) + sums[i])
