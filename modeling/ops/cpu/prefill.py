"""Attention for many queries. Each lies in a vector lane, so no sum ever crosses lanes."""

from llvmlite import ir
from numba import float32, int32, types
from numba.core import cgutils

from .attention import LOWEST, slot_of
from .launch import BFLOAT16, Kernel, Pointer, helper
from .simd import (
    F32,
    FLOATS,
    I32,
    I64,
    LANES,
    Builder,
    Kinds,
    at,
    load,
    next_ticket,
    primitive,
    store,
)

# A tile is so many rows by a panel of queries: as many sums as leave registers for the operands.
PANEL_QUERIES, TILE_HEIGHT = 2 * LANES, 12 if LANES == 16 else 6
# A task is so many (token, head) pairs that share their keys, which it reads a block at a time.
TASK_QUERIES, BLOCK_KEYS = 128, 96
# What a panel keeps for each query, beside its weighted values.
PEAK, TOTAL, FADE, OWN_KEY = (i * PANEL_QUERIES for i in range(4))
PANEL_STATE = 4 * PANEL_QUERIES


@primitive(lambda *_: types.void)
def outer_tile(b: Builder, kinds: Kinds, *values: ir.Value) -> None:
    """out[r] = sum over k of left[r * row_step + k * depth_step] * right[k], for a panel.

    With `fade`, on top of out[r] * fade. In bfloat16 each k is a pair of neighbours.
    """
    left, right, depth, out, *fade = values[3:]
    rows, row_step, depth_step = (kind.literal_value for kind in kinds[:3])
    multiply = b.fma
    if kinds[3].dtype == BFLOAT16:
        left, right = (b.bitcast(pointer, I32.as_pointer()) for pointer in (left, right))
        multiply, row_step, depth = b.dot_pairs, row_step // 2, b.lshr(depth, I64(1))
    targets = [b.at(out, i * LANES) for i in range(2 * rows)]
    firsts = [
        b.fmul(b.read(target), b.read(b.at(fade[0], i % 2 * LANES))) if fade else FLOATS(None)
        for i, target in enumerate(targets)
    ]
    sums = [cgutils.alloca_once_value(b.ir, first) for first in firsts]
    with cgutils.for_range(b.ir, depth) as loop:
        panel = b.at(right, b.mul(loop.index, I64(PANEL_QUERIES)))
        halves = [b.read(b.at(panel, half * LANES)) for half in range(2)]
        column = b.at(left, b.mul(loop.index, I64(depth_step)))
        for r in range(rows):
            factor = b.splat(b.load(b.at(column, r * row_step)))
            for total, half in zip(sums[2 * r :], halves):
                b.store(multiply(factor, half, b.load(total)), total)
    for target, total in zip(targets, sums):
        b.write(target, b.load(total))


@primitive(lambda *_: types.void)
def weigh_panel(b: Builder, kinds: Kinds, *values: ir.Value) -> None:
    """Turn the scores of `count` keys from `first` on into weights, and update the state."""
    scores, first, count, window, scale, state = values
    first, window = (b.splat(b.trunc(value, I32)) for value in (first, window))
    scale = b.splat(scale)
    for half in range(0, PANEL_QUERIES, LANES):
        peak, total, fade, own = (
            b.at(state, field + half) for field in (PEAK, TOTAL, FADE, OWN_KEY)
        )
        age_of_first = b.sub(b.bitcast(b.read(own), first.type), first)
        top, weights = (cgutils.alloca_once_value(b.ir, x) for x in (b.read(peak), FLOATS(None)))
        with cgutils.for_range(b.ir, count) as loop:
            place = b.at(scores, b.add(b.mul(loop.index, I64(PANEL_QUERIES)), I64(half)))
            age = b.sub(age_of_first, b.splat(b.trunc(loop.index, I32)))
            # Without a sign, the age of a later key is huge.
            score = b.select(
                b.icmp_unsigned("<", age, window), b.read(place), FLOATS(-float("inf"))
            )
            b.write(place, score)
            b.store(b.select(b.fcmp_ordered(">", score, b.load(top)), score, b.load(top)), top)
        with cgutils.for_range(b.ir, count) as loop:
            place = b.at(scores, b.add(b.mul(loop.index, I64(PANEL_QUERIES)), I64(half)))
            weight = b.exp_negative(b.fmul(b.fsub(b.read(place), b.load(top)), scale))
            b.write(place, weight)
            b.store(b.fadd(b.load(weights), weight), weights)
        b.write(fade, b.exp_negative(b.fmul(b.fsub(b.read(peak), b.load(top)), scale)))
        b.write(total, b.fma(b.read(total), b.read(fade), b.load(weights)))
        b.write(peak, b.load(top))


@primitive(lambda pointer, index, value: types.void)
def store_bits(
    b: Builder, kinds: Kinds, pointer: ir.Value, index: ir.Value, value: ir.Value
) -> None:
    b.store(b.bitcast(value, F32), b.at(pointer, index))


@helper
def _copy_row(source: Pointer, target: Pointer, size: int) -> None:
    for i in range(size):
        store(target, i, load(source, i))


def workspace_sizes(size: int) -> tuple[int, int]:
    """For each thread: of its queries and keys, and of all that is float32."""
    panels = TASK_QUERIES // PANEL_QUERIES
    shared = (TASK_QUERIES + BLOCK_KEYS) * size
    return shared, shared + BLOCK_KEYS * PANEL_QUERIES + panels * PANEL_STATE


@Kernel
def attend_many(begin: int, end: int, arguments: Pointer) -> None:
    counter, workers, tasks, task_count, q, keys, values, out = arguments[0][:8]
    offsets, starts, lengths, pages, page, window, kv_heads, group = arguments[0][8:16]
    slot_stride, head_stride, size, last_tile, factor = arguments[0][16:21]
    operands, operands_size, floats, floats_size, together = arguments[0][21:]
    tickets, panel_size = task_count * kv_heads, size * PANEL_QUERIES
    for worker in range(begin, end):
        queries, sums = at(operands, worker * operands_size), at(floats, worker * floats_size)
        key_block, value_block = at(queries, TASK_QUERIES * size), at(sums, TASK_QUERIES * size)
        scores = at(value_block, BLOCK_KEYS * size)
        states = at(scores, BLOCK_KEYS * PANEL_QUERIES)
        while True:
            ticket = next_ticket(counter, tickets, workers)
            if ticket >= tickets:
                break
            task, head = at(tasks, ticket % task_count * 3), ticket // task_count
            span, first, count = task[0], task[1], task[2]
            past = lengths[span] - (offsets[span + 1] - offsets[span])
            panels = -(-count // PANEL_QUERIES)
            for row in range(panels * PANEL_QUERIES):
                pair, panel, lane = (
                    first + min(row, count - 1),
                    row // PANEL_QUERIES,
                    row % PANEL_QUERIES,
                )
                index = ((offsets[span] + pair // group) * kv_heads + head) * group + pair % group
                target = at(queries, panel * panel_size + lane * together)
                for i in range(0, size, together):
                    for j in range(together):
                        store(target, i * PANEL_QUERIES + j, load(q, index * size + i + j))
                state = at(states, panel * PANEL_STATE + lane)
                state[PEAK], state[TOTAL] = LOWEST, 0
                store_bits(state, OWN_KEY, int32(past + pair // group))
            for i in range(panels * panel_size):
                sums[i] = 0

            newest = past + (first + count - 1) // group + 1
            for key in range(max(past + first // group + 1 - window, 0), newest, BLOCK_KEYS):
                for i in range(min(BLOCK_KEYS, newest - key)):
                    slot = slot_of(at(starts, span * pages), page, key + i)
                    origin = slot * slot_stride + head * head_stride
                    _copy_row(at(keys, origin), at(key_block, i * size), size)
                    _copy_row(at(values, origin), at(value_block, i * size), size)
                for panel in range(panels):
                    last = first + min((panel + 1) * PANEL_QUERIES, count) - 1
                    seen = min(BLOCK_KEYS, past + last // group + 1 - key)
                    if seen <= 0:
                        continue
                    own, state = at(queries, panel * panel_size), at(states, panel * PANEL_STATE)
                    for i in range(0, seen, TILE_HEIGHT):
                        rows, tile = at(key_block, i * size), at(scores, i * PANEL_QUERIES)
                        outer_tile(TILE_HEIGHT, size, 1, rows, own, size, tile)
                    weigh_panel(scores, key, seen, window, float32(factor), state)
                    total, fade = at(sums, panel * panel_size), at(state, FADE)
                    for i in range(0, size, TILE_HEIGHT):
                        columns, tile = at(value_block, i), at(total, i * PANEL_QUERIES)
                        if i + TILE_HEIGHT <= size:
                            outer_tile(TILE_HEIGHT, 1, size, columns, scores, seen, tile, fade)
                        else:
                            outer_tile(last_tile, 1, size, columns, scores, seen, tile, fade)

            for row in range(count):
                pair, panel, lane = first + row, row // PANEL_QUERIES, row % PANEL_QUERIES
                index = ((offsets[span] + pair // group) * kv_heads + head) * group + pair % group
                inverse = float32(1) / states[panel * PANEL_STATE + TOTAL + lane]
                for i in range(size):
                    value = sums[panel * panel_size + i * PANEL_QUERIES + lane]
                    store(out, index * size + i, value * inverse)
