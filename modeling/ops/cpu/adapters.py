"""Adds the adapters' products to those of their matrices. Each thread takes a share of every job.

The jobs are those of `matmul`, but begin with a span of `Ranks` in place of two addresses.
"""

from numba import float32

from ..ranks import DOWN, RANK, UP, UP_STRIDE
from .launch import Kernel, Pointer, helper
from .matmul import COLUMN, COUNT, FIRST, HEIGHT, JOB
from .simd import at, load, pointer_to, scratch, store

UP_ROWS, UP_RANKS, FAR_STRIDE = 64, 64, 128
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


@helper
def _gather(table: Pointer, like: Pointer, ranks: int, top: int, rows: int, tile: Pointer) -> None:
    """These rows of each rank's column of `up`, side by side."""
    if table[UP_STRIDE] > FAR_STRIDE:  # in a stack, whose rows are best read one after the other
        for i in range(rows):
            for k in range(ranks):
                column = pointer_to(like, table[k * RANK + UP])
                tile[k * UP_ROWS + i] = load(column, (top + i) * table[k * RANK + UP_STRIDE])
        return
    for k in range(ranks):
        column, stride = pointer_to(like, table[k * RANK + UP]), table[k * RANK + UP_STRIDE]
        for i in range(rows):
            tile[k * UP_ROWS + i] = load(column, (top + i) * stride)


@Kernel
def project_up(begin: int, end: int, arguments: Pointer) -> None:
    """The experts of a stack share their cache lines, so all jobs take a block of rows in turn."""
    workers, jobs, job_count, table, like, inner, width, out, out_stride = arguments[0]
    tile, sums, tallest = scratch(UP_TILE), scratch(UP_ROWS), 0
    for i in range(UP_TILE):
        tile[i] = 0
    for index in range(job_count[0]):
        tallest = max(tallest, jobs[index * JOB + HEIGHT])
    for done in range(0, tallest * (end - begin) // workers + 1, UP_ROWS):
        for index in range(job_count[0]):
            job = at(jobs, index * JOB)
            top = job[HEIGHT] * begin // workers + done
            rows = min(UP_ROWS, job[HEIGHT] * end // workers - top)
            for first in range(job[0], job[0] + job[1] * (rows > 0), UP_RANKS):
                ranks, offset = min(UP_RANKS, job[0] + job[1] - first), first % width
                _gather(at(table, first * RANK), like, ranks, top, rows, tile)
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
