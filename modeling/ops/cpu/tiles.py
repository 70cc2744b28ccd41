"""The innermost loops: small blocks of a matrix product whose sums stay in vector registers."""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .launch import BFLOAT16
from .simd import FLOATS, HAS_BF16_DOT, I8, I64, LANES, WORDS, Builder, Kinds, primitive

ROWS = 4
TOKENS = LANES // ROWS
# As many as leave registers for the operands: AVX2 has 16.
MATMUL_TOKENS = max(TOKENS, 3)
# Marks an input that `split` has prepared.
SPLIT = types.int32


def dot_products(
    b: Builder,
    count: int,
    depth: ir.Value,
    chunk: int,
    add: Callable[..., list[ir.Value]],
    out: ir.Value,
    out_stride: ir.Value,
) -> None:
    """Run `add(sums, chunk index, length if it is a partial chunk)` along `depth`, and write
    [tokens, ROWS] totals."""
    sums = [cgutils.alloca_once_value(b.ir, FLOATS(None)) for _ in range(count)]

    def step(index: ir.Value, length: ir.Value) -> None:
        for variable, value in zip(
            sums, add([b.load(variable) for variable in sums], index, length)
        ):
            b.store(value, variable)

    chunks, rest = b.udiv(depth, I64(chunk)), b.urem(depth, I64(chunk))
    with cgutils.for_range(b.ir, chunks) as loop:
        step(loop.index, None)
    with b.if_then(b.icmp_signed(">", rest, I64(0))):
        step(chunks, rest)
    for first in range(0, count, LANES):
        part = sums[first : first + LANES]
        totals = b.totals([b.load(variable) for variable in part])
        for row in range(0, len(part), ROWS):
            target = b.at(out, b.mul(out_stride, I64((first + row) // ROWS)))
            b.write(target, b.pick(totals, range(row, row + ROWS)))


def prefetch_rows(
    b: Builder,
    rows: list[ir.Value],
    index: ir.Value,
    ahead: ir.Value,
    pace: ir.Value,
    read_once: bool,
) -> None:
    for row in rows:
        b.prefetch(
            b.at(b.bitcast(row, I8.as_pointer()), b.add(ahead, b.mul(index, pace))), read_once
        )


@primitive(lambda *_: types.void)
def dot_tile(
    b: Builder,
    kinds: Kinds,
    tokens: ir.Value,
    rows: ir.Value,
    x: ir.Value,
    depth: ir.Value,
    *rest: ir.Value,
) -> None:
    """out[t, r] = rows[r] . x[t], for a constant number of tokens.

    Meanwhile prefetches from `ahead` bytes past each row, moving `pace` 64ths of a byte for each
    byte read.
    """
    out, out_stride, ahead, pace = rest
    tokens, row_kind, x_kind = kinds[0].literal_value, kinds[1].dtype.dtype, kinds[2].dtype
    rows, inputs = (
        cgutils.unpack_tuple(b.ir, rows),
        [b.at(x, b.mul(depth, I64(t))) for t in range(tokens)],
    )
    is_split = row_kind == BFLOAT16 and x_kind == SPLIT
    in_pairs = is_split or row_kind == x_kind == BFLOAT16
    chunk = 2 * LANES if in_pairs else LANES
    pace = b.lshr(b.mul(pace, I64(chunk * row_kind.bitwidth // 8)), I64(6))
    multiply = b.dot_pairs if in_pairs and HAS_BF16_DOT else b.fma

    def operands(
        pointer: ir.Value, kind: types.Type, index: ir.Value, length: ir.Value
    ) -> list[ir.Value]:
        stored = b.read(b.at(pointer, b.mul(index, I64(chunk))), chunk, length)
        if not in_pairs:
            return [b.widen(stored, kind)]
        words = b.bitcast(stored, WORDS)
        if HAS_BF16_DOT:
            return [words]
        return [
            b.bitcast(half, FLOATS)
            for half in (b.shl(words, WORDS(16)), b.and_(words, WORDS(-65536)))
        ]

    def add(sums: list[ir.Value], index: ir.Value, length: ir.Value) -> list[ir.Value]:
        if not isinstance(kinds[7], types.Literal):
            prefetch_rows(b, rows, index, ahead, pace, read_once=tokens == 1)
        if is_split:
            for part in range(2):
                b.read_again()
                start = b.add(b.mul(index, I64(chunk)), I64(part * LANES))
                right = [b.bitcast(b.read(b.at(pointer, start)), FLOATS) for pointer in inputs]
                for r, row in enumerate(rows):
                    if part and r and tokens == MATMUL_TOKENS:  # the mask takes its register
                        b.read_again()
                        right[-1] = b.bitcast(b.read(b.at(inputs[-1], start)), FLOATS)
                    left = operands(row, row_kind, index, length)[part]
                    for t in range(tokens):
                        sums[t * ROWS + r] = multiply(left, right[t], sums[t * ROWS + r])
            return sums
        right = [operands(pointer, x_kind, index, length) for pointer in inputs]
        for r, row in enumerate(rows):
            for part, left in enumerate(operands(row, row_kind, index, length)):
                for t in range(tokens):
                    sums[t * ROWS + r] = multiply(left, right[t][part], sums[t * ROWS + r])
        return sums

    dot_products(b, tokens * ROWS, depth, chunk, add, out, out_stride)


@primitive(lambda *_: types.void)
def mix_tile(
    b: Builder,
    kinds: Kinds,
    size: ir.Value,
    weights: ir.Value,
    weight_stride: ir.Value,
    values: ir.Value,
    *rest: ir.Value,
) -> None:
    """out[r] += weights[r] @ values for ROWS rows.

    A row of `out` is `size`, a constant, rounded up to LANES. Meanwhile prefetches from `ahead`,
    which is laid out like `values`.
    """
    value_stride, count, out, ahead = rest
    size, line = kinds[0].literal_value, 512 // kinds[3].dtype.bitwidth
    out_stride = -(-size // LANES) * LANES
    for first in range(0, size, TOKENS * LANES):
        offsets = range(first, min(first + TOKENS * LANES, size), LANES)
        targets = [[b.at(out, r * out_stride + offset) for offset in offsets] for r in range(ROWS)]
        sums = [
            [cgutils.alloca_once_value(b.ir, b.read(target)) for target in row] for row in targets
        ]
        with cgutils.for_range(b.ir, count) as loop:
            value, later = (b.at(p, b.mul(loop.index, value_stride)) for p in (values, ahead))
            for offset in offsets:
                if offset % line == 0:
                    b.prefetch(b.at(later, offset), read_once=False)
            stored = [
                b.read(b.at(value, o), LANES, I64(size - o) if size - o < LANES else None)
                for o in offsets
            ]
            vectors = [b.widen(vector, kinds[3].dtype) for vector in stored]
            for r, row in enumerate(sums):
                weight = b.splat(
                    b.load(b.at(weights, b.add(loop.index, b.mul(weight_stride, I64(r)))))
                )
                for variable, vector in zip(row, vectors):
                    b.store(b.fma(weight, vector, b.load(variable)), variable)
        for row_targets, row in zip(targets, sums):
            for target, variable in zip(row_targets, row):
                b.write(target, b.load(variable))
