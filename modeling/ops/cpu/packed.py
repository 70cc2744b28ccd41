"""Products with packed matrices, in integers, straight from the stored words.

Levels and inputs meet as pairs of 16-bit numbers. The few inputs that a lane sums have a scale of
their own, so their rounding is far below that of a 16-bit float. Float32 inputs get a second pass,
over what the first left.
"""

from typing import NamedTuple

from llvmlite import ir
from numba import float32, int32, types
from numba.core import cgutils

from .launch import FLOAT16, Constant, Kernel, Pointer
from .matmul import (
    COLUMN,
    COUNT,
    DATA,
    FIRST,
    ROW_BLOCK,
    SCALES,
    SUMS,
    TOKEN_BLOCK,
    count_tickets,
    locate,
    spread_rows,
    write_sums,
)  # fmt: skip
from .simd import (
    FLOATS,
    I64,
    IS_ZEN_4,
    LANES,
    WORDS,
    Builder,
    Kinds,
    at,
    load,
    next_ticket,
    pointer_to,
    primitive,
    scratch,
    store,
)  # fmt: skip
from .tiles import ROWS, dot_products, prefetch_rows

PACKED_TOKENS = 4
PACKED_PREFETCH_BYTES = 1024 if IS_ZEN_4 else 2048
# So many sets of rows meet all of a block's tokens while they are in the cache.
ROW_SETS = 16
ROWS_AT_ONCE = 2
# Adding this rounds to an integer, and leaves it in the low bits.
ROUNDER = 1.5 * 2**23


class Chunks(NamedTuple):
    """How a row is taken apart. A chunk is `vectors` of words, whose lanes share their scales."""

    bits: int
    group_words: int  # 0 if the row is one group
    has_zeros: int
    vectors: int
    passes: int

    @classmethod
    def of(cls, bits: int, words: int, groups: int, has_zeros: bool, is_wide: bool) -> "Chunks":
        group_words = words // groups
        vectors = 2 if bits == 8 and group_words % (2 * LANES) == 0 else 1
        return cls(bits, group_words if groups > 1 else 0, has_zeros, vectors, 1 + is_wide)

    @classmethod
    def compiled_in(cls, kinds: Kinds) -> "Chunks":
        return cls(*(kind.literal_value for kind in kinds[-1]))

    @property
    def constants(self) -> list[Constant]:
        return list(map(Constant, self))

    @property
    def fields(self) -> int:
        """In each half of a word."""
        return 16 // self.bits

    @property
    def pass_words(self) -> int:
        """Of inputs: a vector of pairs for each field, one of scales, and one of sums."""
        return (self.vectors * self.fields + 2) * LANES

    def input_words(self, words: int) -> int:
        return -(-words // (self.vectors * LANES)) * self.passes * self.pass_words


def short_scale(b: Builder, peak: ir.Value) -> ir.Value:
    """For inputs whose largest magnitude has these bits. It is a power of two, so that most 16-bit
    floats come through exactly."""
    peak = b.select(b.icmp_signed(">", peak, WORDS(1 << 27)), peak, WORDS(1 << 27))
    power = b.and_(b.add(peak, WORDS(1 << 9)), WORDS(0x7F800000))
    return b.fmul(b.bitcast(power, FLOATS), FLOATS(2.0**-14))


@primitive(lambda *_: types.void)
def round_chunk(b: Builder, kinds: Kinds, *values: ir.Value) -> None:
    """Turn a chunk's inputs, of which `count` exist, into what `packed_tile` takes."""
    x, count, out = values[:3]
    chunks = Chunks.compiled_in(kinds)
    levels, out = 2 * chunks.fields, b.bitcast(out, FLOATS.element.as_pointer())
    size, columns = levels * LANES, []
    for vector in range(chunks.vectors):
        is_whole = isinstance(kinds[1], types.Literal)
        stored = b.read(b.at(x, vector * size), size, None if is_whole else count)
        picked = [b.pick(stored, range(i, size, levels)) for i in range(levels)]
        columns += [b.widen(column, kinds[0].dtype) for column in picked]
    for index in range(chunks.passes):
        # The bits of numbers without a sign are in the same order as the numbers, NaN last.
        peak = WORDS(0)
        for column in columns:
            magnitude = b.and_(b.bitcast(column, WORDS), WORDS(0x7FFFFFFF))
            peak = b.select(b.icmp_signed(">", magnitude, peak), magnitude, peak)
        scale = short_scale(b, peak)
        inverse, whole = b.fdiv(FLOATS(1.0), scale), FLOATS(ROUNDER)
        shifted = [b.fma(column, inverse, whole) for column in columns]
        rounded = [b.fmul(b.fsub(value, whole), scale) for value in shifted]
        target, total = b.at(out, index * chunks.pass_words), rounded[0]
        for value in rounded[1:]:
            total = b.fadd(total, value)
        for pair in range(len(columns) // 2):
            low = pair // chunks.fields * levels + pair % chunks.fields
            first, second = (b.bitcast(shifted[i], WORDS) for i in (low, low + chunks.fields))
            b.write(
                b.at(target, pair * LANES),
                b.or_(b.and_(first, WORDS(0xFFFF)), b.shl(second, WORDS(16))),
            )
        middle = 1 if chunks.has_zeros else 1 << chunks.bits - 1
        b.write(b.at(target, chunks.pass_words - 2 * LANES), scale)
        b.write(b.at(target, chunks.pass_words - LANES), b.fmul(total, FLOATS(-float(middle))))
        columns = [b.fsub(column, value) for column, value in zip(columns, rounded)]


@primitive(lambda *_: types.void)
def packed_tile(b: Builder, kinds: Kinds, *values: ir.Value) -> None:
    """out[t, r] = rows[r] . x[t], for a constant number of tokens and rows of `depth` words."""
    rows, scales, groups, depth, x, x_stride, out = cgutils.unpack_tuple(b.ir, values[1])
    tokens, chunks = kinds[0].literal_value, Chunks.compiled_in(kinds)
    scale_kind = kinds[1][1].dtype.dtype
    rows, scales = cgutils.unpack_tuple(b.ir, rows), cgutils.unpack_tuple(b.ir, scales)
    bits, group_words, chunk_words = chunks.bits, chunks.group_words, chunks.vectors * LANES
    mask = WORDS(((1 << bits) - 1) * 0x10001)

    def of_groups(pointer: ir.Value, index: ir.Value, length: ir.Value) -> ir.Value:
        """For each lane, its group's entry."""
        if group_words:
            pointer = b.at(pointer, b.udiv(b.mul(index, I64(chunk_words)), I64(group_words)))
        if not 0 < group_words < LANES:
            return b.widen(b.splat(b.load(pointer)), scale_kind)
        count = None if length is None else b.udiv(length, I64(group_words))
        stored, lanes = (
            b.read(pointer, LANES // group_words, count),
            [i // group_words for i in range(LANES)],
        )
        if scale_kind == FLOAT16:
            return b.pick(b.widen(stored, scale_kind), lanes)
        return b.widen(b.pick(stored, lanes), scale_kind)

    def levels_of(row: ir.Value, index: ir.Value, length: ir.Value) -> list[ir.Value]:
        start = b.at(row, b.mul(index, I64(chunk_words)))
        words = [b.read(b.at(start, v * LANES), LANES, length) for v in range(chunks.vectors)]
        return [
            b.and_(b.lshr(w, WORDS(bits * i)), mask) for w in words for i in range(chunks.fields)
        ]

    def add(sums: list[ir.Value], index: ir.Value, length: ir.Value) -> list[ir.Value]:
        for line in range(0, 4 * chunk_words, 64):
            prefetch_rows(
                b, rows, index, I64(PACKED_PREFETCH_BYTES + line), I64(4 * chunk_words), tokens == 1
            )
        if group_words:
            prefetch_rows(
                b, scales, index, I64(256), I64(2 * chunk_words // group_words), tokens == 1
            )
        chunk = b.at(x, b.mul(index, I64(chunks.passes * chunks.pass_words)))
        for top in range(0, ROWS, ROWS_AT_ONCE):
            b.read_again()
            some = range(top, top + ROWS_AT_ONCE)
            levels = {r: levels_of(rows[r], index, length) for r in some}
            factors = {r: of_groups(scales[r], index, length) for r in some}
            zeros = {
                r: of_groups(b.at(scales[r], groups), index, length)
                for r in some
                if chunks.has_zeros
            }
            for t in range(tokens):
                for part in range(chunks.passes):
                    start = b.at(
                        chunk, b.add(b.mul(x_stride, I64(t)), I64(part * chunks.pass_words))
                    )
                    *pairs, scale, offset = (
                        b.read(b.at(start, i)) for i in range(0, chunks.pass_words, LANES)
                    )
                    scale, offset = b.bitcast(scale, FLOATS), b.bitcast(offset, FLOATS)
                    for r in some:
                        dots = b.sitofp(b.short_dots(list(zip(levels[r], pairs))), FLOATS)
                        product = b.fma(dots, scale, b.fmul(offset, zeros[r]) if zeros else offset)
                        sums[t * ROWS + r] = b.fma(product, factors[r], sums[t * ROWS + r])
        return sums

    dot_products(b, tokens * ROWS, depth, chunk_words, add, out, I64(ROW_BLOCK))


@Kernel
def round_inputs(begin: int, end: int, arguments: Pointer) -> None:
    x, columns, out, out_stride, chunk_words = arguments[0][:5]
    bits, _, _, vectors, _ = chunks = arguments[0][5:]
    size = vectors * LANES * 32 // bits
    for token in range(begin, end):
        for chunk in range(-(-columns // size)):
            inputs, rest = at(x, token * columns + chunk * size), columns - chunk * size
            target = at(out, token * out_stride + chunk * chunk_words)
            if rest >= size:
                round_chunk(inputs, 0, target, chunks)
            else:
                round_chunk(inputs, rest, target, chunks)


@Kernel
def packed_matmul(begin: int, end: int, arguments: Pointer) -> None:
    counter, workers, jobs, job_count, step, like, x, words, out, out_stride = arguments[0][:10]
    scale_like, groups, x_stride = arguments[0][10:13]
    chunks = arguments[0][13:]
    tickets, sums = count_tickets(jobs, job_count[0], step), scratch(SUMS)
    scale_stride = groups * (1 + chunks[2])  # with the zeros
    for _ in range(begin, end):
        while True:
            ticket = next_ticket(counter, tickets, workers)
            if ticket >= tickets:
                break
            job, top, height = locate(jobs, ticket, step)
            block, apart = at(pointer_to(like, job[DATA]), top * words), -(-height // ROWS)
            block_scales = at(pointer_to(scale_like, job[SCALES]), top * scale_stride)
            for first in range(job[FIRST], job[FIRST] + job[COUNT], TOKEN_BLOCK):
                tokens = min(TOKEN_BLOCK, job[FIRST] + job[COUNT] - first)
                for sets in range(0, apart, ROW_SETS):
                    token = 0
                    while token < tokens:
                        rest = tokens - token
                        count = PACKED_TOKENS if rest >= PACKED_TOKENS else min(rest, 2)
                        inputs = at(x, (first + token) * x_stride)
                        for i in range(sets, min(sets + ROW_SETS, apart)):
                            rows = spread_rows(block, words, i, apart, height)
                            scales = spread_rows(block_scales, scale_stride, i, apart, height)
                            tile = at(sums, token * ROW_BLOCK + i * ROWS)
                            operands = rows, scales, groups, words, inputs, x_stride, tile
                            if count == 1:
                                packed_tile(1, operands, chunks)
                            elif count == 2:
                                packed_tile(2, operands, chunks)
                            else:
                                packed_tile(PACKED_TOKENS, operands, chunks)
                        token += count
                target = at(out, first * out_stride + job[COLUMN] + top)
                write_sums(target, out_stride, sums, tokens, apart, height)


@Kernel
def unpack(begin: int, end: int, arguments: Pointer) -> None:
    """Packed rows as floating point, for torch's GEMM."""
    data, scales, out, words, groups, bits, has_zeros = arguments[0]
    levels, group_words = 32 // bits, words // groups
    for row in range(begin, end):
        row_scales = at(scales, row * groups * (1 + has_zeros))
        for group in range(groups):
            scale = load(row_scales, group)
            zero = load(row_scales, groups + group) if has_zeros else float32(1 << bits - 1)
            first = (row * groups + group) * group_words
            for word in range(first, first + group_words):
                packed = data[word]
                for i in range(levels):
                    level = float32(int32(packed >> bits * i & (1 << bits) - 1))
                    store(out, word * levels + i, (level - zero) * scale)
