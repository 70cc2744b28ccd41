"""Matrix products that read each weight once, straight from its stored format."""

from typing import TypeAlias

from .launch import Kernel, Pointer, helper
from .simd import IS_ZEN_5, LANES, at, next_ticket, pointer_to, scratch, store
from .tiles import MATMUL_TOKENS, ROWS, dot_tile

# A job is one matrix and its tokens. `FIRST` is the first of them, `COLUMN` where the product
# starts in a row of `out`.
DATA, SCALES, HEIGHT, FIRST, COUNT, COLUMN = range(6)
JOB = 6
# A thread takes up to this many rows at a time, and meets them with this many tokens.
ROW_BLOCK, TOKEN_BLOCK = 2048 if IS_ZEN_5 else 512, 32
# Several runs of rows for each thread even out cores that differ. Zen 5 loses more by starting one.
RUNS_EACH = 1 if IS_ZEN_5 else 2
PREFETCH_BYTES = 1536 if IS_ZEN_5 else 1024
SUMS, ODD_TOKENS = ROW_BLOCK * TOKEN_BLOCK, MATMUL_TOKENS - 1
Rows: TypeAlias = tuple[Pointer, Pointer, Pointer, Pointer]


def run_length(rows: int, workers: int, unit: int) -> int:
    """How many of a matrix's rows a thread takes at a time: a multiple of `unit`."""
    units = -(-rows // (RUNS_EACH * workers * unit))
    return min(max(units, 1) * unit, ROW_BLOCK)


@helper
def count_tickets(jobs: Pointer, count: int, step: int) -> int:
    total = 0
    for job in range(count):
        total += -(-jobs[job * JOB + HEIGHT] // step)
    return total


@helper
def locate(jobs: Pointer, ticket: int, step: int) -> tuple[Pointer, int, int]:
    """A ticket's job, its first row and its number of rows."""
    while ticket * step >= jobs[HEIGHT]:
        ticket -= -(-jobs[HEIGHT] // step)
        jobs = at(jobs, JOB)
    return jobs, ticket * step, min(step, jobs[HEIGHT] - ticket * step)


@helper
def spread_rows(block: Pointer, stride: int, i: int, apart: int, height: int) -> Rows:
    """Four rows that lie far apart. Memory serves four long streams faster than one."""
    last = height - 1
    return (
        at(block, i * stride),
        at(block, min(i + apart, last) * stride),
        at(block, min(i + 2 * apart, last) * stride),
        at(block, min(i + 3 * apart, last) * stride),
    )


@helper
def write_sums(
    out: Pointer, stride: int, sums: Pointer, tokens: int, apart: int, height: int
) -> None:
    for token in range(tokens):
        for r in range(ROWS):
            for i in range(min(apart, height - r * apart)):
                store(out, token * stride + r * apart + i, sums[token * ROW_BLOCK + i * ROWS + r])


@helper
def _multiply(
    rows: Rows, x: Pointer, tokens: int, depth: int, sums: Pointer, row_bytes: int
) -> None:
    """Each pass fetches its share of the next rows, so that memory works while we multiply."""
    passes, done = -(-tokens // MATMUL_TOKENS), 0
    pace, share = -(-64 // passes), row_bytes // passes
    next_rows = max(row_bytes, 2 * PREFETCH_BYTES)
    for index in range(passes):
        count = -(-(tokens - done) // (passes - index))  # even passes: one token is a poor one
        inputs, tile = at(x, done * depth), at(sums, done * ROW_BLOCK)
        ahead = next_rows + index * share if passes > 1 else PREFETCH_BYTES
        if count == MATMUL_TOKENS:
            dot_tile(MATMUL_TOKENS, rows, inputs, depth, tile, ROW_BLOCK, ahead, pace)
        elif count == 1:
            dot_tile(1, rows, inputs, depth, tile, ROW_BLOCK, ahead, pace)
        elif count == 2:
            dot_tile(2, rows, inputs, depth, tile, ROW_BLOCK, ahead, pace)
        else:
            dot_tile(ODD_TOKENS, rows, inputs, depth, tile, ROW_BLOCK, ahead, pace)
        done += count


@Kernel
def matmul(begin: int, end: int, arguments: Pointer) -> None:
    counter, workers, jobs, job_count, step, like = arguments[0][:6]
    x, depth, out, out_stride, item_size = arguments[0][6:]
    tickets, sums = count_tickets(jobs, job_count[0], step), scratch(SUMS)
    row_bytes = depth * item_size
    for _ in range(begin, end):
        while True:
            ticket = next_ticket(counter, tickets, workers)
            if ticket >= tickets:
                break
            job, top, height = locate(jobs, ticket, step)
            block, apart = at(pointer_to(like, job[DATA]), top * depth), -(-height // ROWS)
            for first in range(job[FIRST], job[FIRST] + job[COUNT], TOKEN_BLOCK):
                tokens = min(TOKEN_BLOCK, job[FIRST] + job[COUNT] - first)
                for i in range(apart):
                    rows = spread_rows(block, depth, i, apart, height)
                    _multiply(
                        rows, at(x, first * depth), tokens, depth, at(sums, i * ROWS), row_bytes
                    )
                target = at(out, first * out_stride + job[COLUMN] + top)
                write_sums(target, out_stride, sums, tokens, apart, height)


@Kernel
def split(begin: int, end: int, arguments: Pointer) -> None:
    """Widen bfloat16 inputs once for all rows: a vector of even columns, then one of odd ones."""
    x, out = arguments[0]
    for chunk in range(begin, end):
        for lane in range(LANES):
            for part in range(2):
                out[(2 * chunk + part) * LANES + lane] = x[2 * (chunk * LANES + lane) + part] << 16
