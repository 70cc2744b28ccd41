"""Products of many tokens with packed matrices.

A panel of rows is unpacked once, a row to each vector lane, and then meets every token. So no sum
crosses lanes. Levels and inputs meet as pairs of 16-bit integers, scaled once for each block of
columns; or as pairs of bfloat16, where the processor multiplies those.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .launch import BFLOAT16, Kernel, Pointer, helper
from .matmul import COLUMN, COUNT, DATA, FIRST, SCALES, count_tickets, locate
from .packed import ROUNDER, short_scale
from .simd import (
    F32,
    FLOATS,
    HAS_BF16_DOT,
    I8,
    I16,
    I32,
    I64,
    LANES,
    WORDS,
    Builder,
    Kinds,
    at,
    next_ticket,
    pointer_to,
    primitive,
    scratch,
    store,
)

# A block of columns has one scale for its inputs and one for each row's weights.
BLOCK, PAIRS = 32, 16
PANEL_ROWS, PANEL_BLOCKS = 2 * LANES, 16
# Of a token's inputs for one panel: the pairs, then the scales.
INPUT_SCALES, PANEL_INPUTS = PANEL_BLOCKS * PAIRS, PANEL_BLOCKS * (PAIRS + 1)
# As many tokens as leave registers for the operands; fewer for the last ones.
TILE_TOKENS, TAIL_TOKENS = (12, 4) if LANES == 16 else (6, 2)
PANEL_TOKENS = 264
PANEL_WORDS, PANEL_SCALES = PANEL_BLOCKS * PAIRS * PANEL_ROWS, PANEL_BLOCKS * PANEL_ROWS
PANEL_SUMS = (PANEL_TOKENS + TILE_TOKENS) * PANEL_ROWS
# While a tile meets a block, it fetches so many bytes of the next rows.
FETCH_BYTES = 256


def _is_bfloat16(kind: types.Type) -> bool:
    return HAS_BF16_DOT and kind.dtype == BFLOAT16


@primitive(lambda *_: types.void)
def round_block(b: Builder, kinds: Kinds, *values: ir.Value) -> None:
    """Pairs the inputs as a shift and a mask pair the levels of a word."""
    x, pairs, scale_out, _ = values
    inputs, fields = b.read(x, BLOCK), 16 // kinds[3].literal_value
    if not _is_bfloat16(kinds[0]):
        floats, words = ir.VectorType(F32, BLOCK), ir.VectorType(I32, BLOCK)
        inputs = b.widen(inputs, kinds[0].dtype)
        magnitudes = b.and_(b.bitcast(inputs, words), words(0x7FFFFFFF))
        peak = b.intrinsic(f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, magnitudes)
        scale = short_scale(b, b.splat(peak))
        inverse = b.pick(b.fdiv(FLOATS(1.0), scale), [0] * BLOCK)
        shifted = b.bitcast(b.fadd(b.fmul(inputs, inverse), floats(ROUNDER)), words)
        inputs = b.trunc(shifted, ir.VectorType(I16, BLOCK))
        b.write(scale_out, b.pick(scale, [0]))
    order = [
        word + field + half * fields
        for word in range(0, BLOCK, 2 * fields)
        for field in range(fields)
        for half in range(2)
    ]
    b.write(pairs, b.pick(inputs, order))


def _columns(b: Builder, pointer: ir.Value, offsets: list[ir.Value], count: int) -> list[ir.Value]:
    """The first `count` columns of the rows at these offsets."""
    parts = [b.read(b.at(pointer, offset), count) for offset in offsets]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2])
        parts = [b.pick(first, range(2 * first.type.count), second) for first, second in pairs]
    return [b.pick(parts[0], range(column, count * LANES, count)) for column in range(count)]


@primitive(lambda *_: types.void)
def unpack_block(b: Builder, kinds: Kinds, *values: ir.Value) -> None:
    """For a vector of rows; those past `last` repeat it. A row's block is `bits` words."""
    _, data, words, scales, groups, last, out, scales_out, _, _ = values
    bits, has_zeros = (kind.literal_value for kind in kinds[-2:])
    rows = [b.intrinsic("llvm.smin.i64", I64, I64(lane), last) for lane in range(LANES)]
    columns = _columns(b, data, [b.mul(row, words) for row in rows], bits)
    entries = [b.mul(row, b.mul(groups, I64(1 + has_zeros))) for row in rows]

    def by_row(pointer: ir.Value) -> ir.Value:
        return b.widen(_columns(b, pointer, entries, 1)[0], kinds[3].dtype)

    scale = by_row(scales)
    zero = by_row(b.at(scales, groups)) if has_zeros else FLOATS(float(1 << bits - 1))
    shorts, fields = ir.VectorType(I16, 2 * LANES), 16 // bits
    for pair in range(PAIRS):
        shifted = b.lshr(columns[pair // fields], WORDS(pair % fields * bits))
        if _is_bfloat16(kinds[0]):
            halves = (
                b.and_(x, WORDS((1 << bits) - 1)) for x in (shifted, b.lshr(shifted, WORDS(16)))
            )
            weights = b.paired(*(b.fmul(b.fsub(b.sitofp(x, FLOATS), zero), scale) for x in halves))
        else:
            levels = b.and_(shifted, WORDS(((1 << bits) - 1) * 0x10001))
            zeros = b.mul(b.fptosi(zero, WORDS), WORDS(0x10001))
            weights = b.sub(b.bitcast(levels, shorts), b.bitcast(zeros, shorts))
        b.write(b.at(out, pair * PANEL_ROWS), weights)
    b.write(scales_out, scale)


@primitive(lambda *_: types.void)
def panel_tile(b: Builder, kinds: Kinds, *values: ir.Value) -> None:
    """sums[t] += x[t] . panel, for a constant number of tokens."""
    _, _, panel, scales, blocks, x, sums, ahead = values
    is_float = _is_bfloat16(kinds[0])
    cells = [(t, half) for t in range(kinds[1].literal_value) for half in range(2)]
    targets = {(t, half): b.at(sums, t * PANEL_ROWS + half * LANES) for t, half in cells}
    dots = {
        cell: cgutils.alloca_once_value(b.ir, b.read(target) if is_float else WORDS(None))
        for cell, target in targets.items()
    }
    with cgutils.for_range(b.ir, blocks) as block:
        next_rows = b.at(b.bitcast(ahead, I8.as_pointer()), b.mul(block.index, I64(FETCH_BYTES)))
        for line in range(0, FETCH_BYTES, 64):
            b.prefetch(b.at(next_rows, line), read_once=False)
        with cgutils.for_range(b.ir, b.opaque(I64(PAIRS))) as loop:
            pair = b.add(b.mul(block.index, I64(PAIRS)), loop.index)
            column = b.at(panel, b.mul(pair, I64(PANEL_ROWS)))
            weights = [b.read(b.at(column, half * LANES)) for half in range(2)]
            for (t, half), dot in dots.items():
                both = weights[half], b.splat(b.load(b.at(b.at(x, pair), t * PANEL_INPUTS)))
                total = b.load(dot)
                b.store(b.dot_pairs(*both, total) if is_float else b.short_dots([both], total), dot)
        row_scales = b.at(scales, b.mul(block.index, I64(PANEL_ROWS)))
        for (t, half), dot in () if is_float else dots.items():
            own = b.load(b.at(b.at(x, block.index), t * PANEL_INPUTS + INPUT_SCALES))
            scale = b.fmul(b.read(b.at(row_scales, half * LANES)), b.splat(b.bitcast(own, F32)))
            target = targets[t, half]
            b.write(target, b.fma(b.sitofp(b.load(dot), FLOATS), scale, b.read(target)))
            b.store(WORDS(None), dot)
    for cell in cells if is_float else ():
        b.write(targets[cell], b.load(dots[cell]))


@Kernel
def round_blocks(begin: int, end: int, arguments: Pointer) -> None:
    """`out` is [panels, tokens, PANEL_INPUTS]."""
    x, columns, out, panel_stride, bits = arguments[0]
    for token in range(begin, end):
        for index in range(columns // BLOCK):
            own = at(out, index // PANEL_BLOCKS * panel_stride + token * PANEL_INPUTS)
            inputs, block = at(x, token * columns + index * BLOCK), index % PANEL_BLOCKS
            round_block(inputs, at(own, block * PAIRS), at(own, INPUT_SCALES + block), bits)


@helper
def _meet_tokens(
    like: Pointer, panel: Pointer, scales: Pointer, blocks: int, x: Pointer, tokens: int,
    sums: Pointer, ahead: Pointer, ahead_words: int,
) -> None:  # fmt: skip
    token = fetched = 0
    while token < tokens:
        own, tile = at(x, token * PANEL_INPUTS), at(sums, token * PANEL_ROWS)
        next_rows = at(ahead, fetched if fetched < ahead_words else 0)
        if tokens - token > TILE_TOKENS - TAIL_TOKENS:
            panel_tile(like, TILE_TOKENS, panel, scales, blocks, own, tile, next_rows)
            token += TILE_TOKENS
        else:
            panel_tile(like, TAIL_TOKENS, panel, scales, blocks, own, tile, next_rows)
            token += TAIL_TOKENS
        fetched += blocks * FETCH_BYTES // 4


@Kernel
def panel_matmul(begin: int, end: int, arguments: Pointer) -> None:
    """`out` has the dtype that the inputs had."""
    counter, workers, jobs, job_count, step, like, x, words, out, out_stride = arguments[0][:10]
    scale_like, groups, panel_stride, bits, has_zeros = arguments[0][10:]
    tickets, all_blocks = count_tickets(jobs, job_count[0], step), words // bits
    panel, scales, sums = scratch(PANEL_WORDS, like), scratch(PANEL_SCALES), scratch(PANEL_SUMS)
    for _ in range(begin, end):
        while True:
            ticket = next_ticket(counter, tickets, workers)
            if ticket >= tickets:
                break
            job, first_row, height = locate(jobs, ticket, step)
            data, all_scales = pointer_to(like, job[DATA]), pointer_to(scale_like, job[SCALES])
            last_token, last_row = job[FIRST] + job[COUNT], first_row + height - 1
            for first in range(job[FIRST], last_token, PANEL_TOKENS):
                tokens = min(PANEL_TOKENS, last_token - first)
                for top in range(first_row, last_row + 1, PANEL_ROWS):
                    rows = min(PANEL_ROWS, last_row + 1 - top)
                    for i in range((tokens + TILE_TOKENS) * PANEL_ROWS):
                        sums[i] = 0
                    for start in range(0, all_blocks, PANEL_BLOCKS):
                        blocks = min(PANEL_BLOCKS, all_blocks - start)
                        for lane in range(0, PANEL_ROWS, LANES):
                            row = min(top + lane, last_row)
                            own = at(all_scales, row * groups * (1 + has_zeros))
                            for block in range(start, start + blocks):
                                place = (block - start) * PANEL_ROWS
                                unpack_block(
                                    out, at(data, row * words + block * bits), words,
                                    at(own, block * groups // all_blocks), groups, last_row - row,
                                    at(panel, place * PAIRS + lane), at(scales, place + lane),
                                    bits, has_zeros,
                                )  # fmt: skip
                        inputs = at(x, start // PANEL_BLOCKS * panel_stride + first * PANEL_INPUTS)
                        ahead = at(data, (top + PANEL_ROWS) * words + start * bits * PANEL_ROWS)
                        share = blocks * bits * PANEL_ROWS
                        _meet_tokens(out, panel, scales, blocks, inputs, tokens, sums, ahead, share)
                    for token in range(tokens):
                        target = at(out, (first + token) * out_stride + job[COLUMN] + top)
                        for r in range(rows):
                            store(target, r, sums[token * PANEL_ROWS + r])
