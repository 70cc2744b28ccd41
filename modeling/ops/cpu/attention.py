"""Attention for a few queries in each span, by a running softmax over blocks of keys."""

from numba import float32

from .launch import Kernel, Pointer, helper
from .simd import LANES, at, exp_negative, larger, load, next_ticket, prefetch, scratch, store
from .tiles import ROWS, TOKENS, dot_tile, mix_tile

# A task is up to QUERIES (token, head) pairs that share their keys.
QUERIES, KEYS, MAX_HEAD_SIZE = 32, 256, 256
SCORES, STATES = QUERIES * KEYS, QUERIES * MAX_HEAD_SIZE
KEYS_AHEAD, LOWEST = 16, -3e38


@helper
def slot_of(page_starts: Pointer, page: int, key: int) -> int:
    return page_starts[key // page] + key % page


@helper
def _weigh(
    scores: Pointer,
    low: int,
    high: int,
    count: int,
    scale: float,
    state: Pointer,
    sums: Pointer,
    size: int,
) -> None:
    """Turn scores `low` to `high` into softmax weights and the rest into zeros.

    `state` is (maximum, total).
    """
    visible, peak, total = at(scores, low), state[0], float32(0)
    for i in range(high - low):
        peak = larger(peak, visible[i])
    for i in range(high - low):
        visible[i] = exp_negative((visible[i] - peak) * scale)
        total += visible[i]
    for i in range(low):
        scores[i] = 0
    for i in range(high, count):
        scores[i] = 0
    if peak != state[0]:
        fade = exp_negative((state[0] - peak) * scale)
        state[0], state[1] = peak, state[1] * fade
        for i in range(size):
            sums[i] *= fade
    state[1] += total


@Kernel
def attend(begin: int, end: int, arguments: Pointer) -> None:
    """Writes each query's weighted values, maximum and total for each of `splits` parts of its
    keys."""
    counter, workers, tasks, task_count, splits, q, keys, values, parts = arguments[0][:9]
    offsets, starts, lengths, pages, page, window, kv_heads, group = arguments[0][9:17]
    slot_stride, head_stride, size, factor = arguments[0][17:]
    scale, padded, tickets = (
        float32(factor),
        -(-size // LANES) * LANES,
        task_count * kv_heads * splits,
    )
    queries, scores = scratch(STATES, q), scratch(SCORES)
    sums, states = scratch(STATES), scratch(STATES)
    for _ in range(begin, end):
        while True:
            ticket = next_ticket(counter, tickets, workers)
            if ticket >= tickets:
                break
            split, task, head = (
                ticket % splits,
                ticket // splits % task_count,
                ticket // splits // task_count,
            )
            span, first, count = tasks[3 * task], tasks[3 * task + 1], tasks[3 * task + 2]
            past = lengths[span] - (offsets[span + 1] - offsets[span])
            oldest, newest = (
                max(past + first // group + 1 - window, 0),
                past + (first + count - 1) // group + 1,
            )
            share = -(-(newest - oldest) // splits)
            oldest, newest = oldest + split * share, min(oldest + (split + 1) * share, newest)
            rows = -(-count // ROWS) * ROWS
            for row in range(rows):
                pair = first + min(row, count - 1)
                query = at(
                    q,
                    (((offsets[span] + pair // group) * kv_heads + head) * group + pair % group)
                    * size,
                )
                for i in range(size):
                    queries[row * size + i] = query[i]
                for i in range(padded):
                    sums[row * padded + i] = 0
                states[2 * row], states[2 * row + 1] = LOWEST, 0

            key = oldest
            while key < newest:
                block = min(KEYS, newest - key, page - key % page)
                slot = slot_of(at(starts, span * pages), page, key)
                origin = slot * slot_stride + head * head_stride
                for i in range(0, block, ROWS):
                    for j in range(i, i + ROWS):
                        prefetch(at(keys, origin + (j + KEYS_AHEAD) * slot_stride), size)
                        prefetch(at(values, origin + j * slot_stride), size)
                    four = (
                        at(keys, origin + i * slot_stride),
                        at(keys, origin + min(i + 1, block - 1) * slot_stride),
                        at(keys, origin + min(i + 2, block - 1) * slot_stride),
                        at(keys, origin + min(i + 3, block - 1) * slot_stride),
                    )
                    for row in range(0, rows, TOKENS):
                        dot_tile(
                            TOKENS,
                            four,
                            at(queries, row * size),
                            size,
                            at(scores, row * KEYS + i),
                            KEYS,
                            0,
                            0,
                        )
                for row in range(count):
                    own = past + (first + row) // group - key
                    high = max(min(own + 1, block), 0)
                    low = min(max(own + 1 - window, 0), high)
                    state, total = at(states, 2 * row), at(sums, row * padded)
                    _weigh(at(scores, row * KEYS), low, high, block, scale, state, total, padded)
                key += block
                # These values are in the cache by now, so memory is free to send the next keys.
                ahead = mixed = at(values, origin)
                if key < newest:
                    slot = slot_of(at(starts, span * pages), page, key)
                    ahead = at(keys, slot * slot_stride + head * head_stride)
                for row in range(0, rows, ROWS):
                    weights, total = at(scores, row * KEYS), at(sums, row * padded)
                    mix_tile(size, weights, KEYS, mixed, slot_stride, block, total, ahead)

            for row in range(count):
                pair = first + row
                index = ((offsets[span] + pair // group) * kv_heads + head) * group + pair % group
                part = at(parts, (index * splits + split) * (size + 2))
                for i in range(size):
                    part[i] = sums[row * padded + i]
                part[size], part[size + 1] = states[2 * row] * scale, states[2 * row + 1]


@Kernel
def merge(begin: int, end: int, arguments: Pointer) -> None:
    parts, splits, size, out = arguments[0]
    sums = scratch(MAX_HEAD_SIZE)
    for query in range(begin, end):
        first, peak, total = at(parts, query * splits * (size + 2)), float32(LOWEST), float32(0)
        for split in range(splits):
            peak = larger(peak, first[split * (size + 2) + size])
        for i in range(size):
            sums[i] = 0
        for split in range(splits):
            part = at(first, split * (size + 2))
            fade = exp_negative(part[size] - peak)
            total += fade * part[size + 1]
            for i in range(size):
                sums[i] += fade * load(part, i)
        for i in range(size):
            store(out, query * size + i, sums[i] / total)
