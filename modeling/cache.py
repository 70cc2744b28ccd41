"""A KV cache that stores real tokens only and is not copied at every step."""

import copy
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .cache_storage import Spares, Storage, bucket
from .runs import History, Run
from .spans import Spans

LOST_KEYS = "the sliding layers of this cache no longer hold the keys that this needs; start from an empty cache"


@dataclass
class Row:
    """The tokens held for one row of the batch."""

    columns: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    dropped: int = 0  # how many of the first ones the sliding layers have let go
    pin: int | None = None  # a length that the row may yet be cut back to

    def __len__(self) -> int:
        return len(self.columns)

    def first_held(self, window: int | None) -> int:
        return self.dropped if window else 0


class KVCache(DynamicCache):
    """Rows lie in buffers that grow in buckets. A sliding layer's row is a ring a little longer than the window:
    it wraps by moving its last window to the front, so every kernel can read a row's keys as one stretch.

    An empty `DynamicCache` becomes one of these when the model first fills it. As soon as other code asks for its
    `layers`, it turns back into a `DynamicCache` with the same content, so it can be read and edited like stock's.
    """

    is_compileable = False
    is_croppable = True

    @classmethod
    def can_adopt(cls, cache: Any) -> bool:
        if type(cache) is not DynamicCache:
            return isinstance(cache, cls)
        usual = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
        return usual and not cache.offloading and cache.get_seq_length() == 0

    @classmethod
    def adopt(cls, cache: Any, windows: list[int | None]) -> "KVCache":
        if not isinstance(cache, cls):
            recording = any(getattr(layer, "record_past", False) for layer in vars(cache).pop("layers"))
            cache.__class__ = cls
            cache.windows, cache.recording, cache.spares = windows, recording, Spares()
            cache.rows, cache.width, cache.storage = [], 0, Storage(0, {})
        if cache.windows != windows:
            raise ValueError("this cache was filled by a model with other layers")
        return cache

    windows: list[int | None]
    recording: bool
    spares: Spares
    rows: list[Row]
    width: int  # columns seen, padding included: stock's sequence length
    storage: Storage

    def open(self, rows: int, mask: Tensor | None) -> list[History]:
        """Begin a call. Cached tokens that `mask` now marks as padding are forgotten."""
        if not self.width:
            self.rows = [Row(pin=0 if self.recording else None) for _ in range(rows)]
        if len(self.rows) != rows:
            raise ValueError(f"the cache holds {len(self.rows)} rows, but the input has {rows}")
        self.crop_to(self.width)  # what a failed call left behind
        if mask is not None and self.width:
            kept = [flags[row.columns] for flags, row in zip(mask, self.rows)]
            if not all(flags.all() for flags in kept):
                self._rearrange([(i, flags.nonzero()[:, 0].tolist()) for i, flags in enumerate(kept)], [0] * rows)
        if not self.recording:
            self.pin(on=False)
        return [History(len(row), row.positions[-1] + 1 if row.positions else 0) for row in self.rows]

    def continuation(self, row: int, count: int) -> Run:
        """`count` more tokens, in the columns from `width` on, for the document that `row` ends with."""
        held = self.rows[row]
        position = held.positions[-1] + 1 if held.positions else 0
        columns = range(self.width, self.width + count)
        return Run(row, columns, range(position, position + count), min(len(held), position))

    def append(self, runs: list[Run], rest: Sequence[Run] = ()) -> dict[int | None, Spans]:
        """Make room for the runs, and say for each window what they see. `rest` will follow in the same call."""
        room, later = [0] * len(self.rows), [0] * len(self.rows)
        for counts, source in ((room, runs), (later, rest)):
            for run in source:
                counts[run.row] += len(run.columns)
        if not all(self._fits(window, room) for window in set(self.windows)):
            self._rearrange([(i, range(len(row))) for i, row in enumerate(self.rows)], room, later)
        ends = []
        for run in runs:
            self.rows[run.row].columns += run.columns
            self.rows[run.row].positions += run.positions
            ends.append(len(self.rows[run.row]))
        spans, queries = {}, [len(run.columns) for run in runs]
        for window, capacity in self.storage.capacities.items():
            lengths = [count + min(run.past, window - 1 if window else run.past) for run, count in zip(runs, queries)]
            firsts = [end - size - self.rows[r.row].first_held(window) for r, end, size in zip(runs, ends, lengths)]
            if min(firsts) < 0:
                raise ValueError(LOST_KEYS)
            starts = [run.row * capacity + first for run, first in zip(runs, firsts)]
            spans[window] = Spans(queries, lengths, window, starts, capacity)
        return spans

    def pin(self, rows: Sequence[int] | None = None, on: bool = True, back: int = 0) -> None:
        """Keep enough keys to return to where these rows are now, or were `back` tokens ago."""
        for row in self.rows if rows is None else [self.rows[i] for i in rows]:
            row.pin = len(row) - back if on else None

    def truncate(self, row: int, length: int) -> None:
        held = self.rows[row]
        if length and held.dropped and length - max(filter(None, self.windows)) + 1 < held.dropped:
            raise ValueError(LOST_KEYS)
        del held.columns[length:], held.positions[length:]
        held.dropped = min(held.dropped, length)

    def crop_to(self, width: int) -> None:
        for i, row in enumerate(self.rows):
            self.truncate(i, bisect_left(row.columns, width))
        self.width = width

    def _fits(self, window: int | None, room: list[int]) -> bool:
        capacity = self.storage.capacities.get(window, 0) if self.storage.rows == len(self.rows) else 0
        if window and capacity > bucket(bucket(window + max(room))) and all(row.pin is None for row in self.rows):
            return False  # it grew for a long prompt
        return all(len(row) - row.first_held(window) + new <= capacity for row, new in zip(self.rows, room))

    def _rearrange(self, picks: list[tuple[int, Sequence[int]]], room: list[int], later: Sequence[int] = ()) -> None:
        """Rebuild the rows, each from some tokens of an old row, with `room` for more. Sliding layers wrap here."""
        old, rows = self.storage, []
        reach = max(filter(None, self.windows), default=0)
        for source, tokens in picks:
            was = self.rows[source]
            needed_from = min(len(tokens), len(tokens) if was.pin is None else was.pin) - reach + 1
            dropped = max(bisect_left(tokens, was.dropped), needed_from if reach else 0)
            rows.append(Row([was.columns[i] for i in tokens], [was.positions[i] for i in tokens], dropped, was.pin))
        capacities = {}
        for window in set(self.windows):
            extra = room if window or not later else [now + then for now, then in zip(room, later)]
            needed = max(len(row) - row.first_held(window) + new for row, new in zip(rows, extra))
            current = old.capacities.get(window, 0)
            roomy = needed <= current and (not window or needed < window)
            capacities[window] = current if roomy and current <= bucket(bucket(needed)) else bucket(needed, len(rows))
        same = (old.rows, old.capacities) == (len(rows), capacities)
        new = old if same else self.spares.take(len(rows), capacities)
        keep_old = same or self.spares.wants(old)

        for window, capacity in capacities.items():
            sources, targets = [], []
            for i, ((source, tokens), row) in enumerate(zip(picks, rows)):
                origin = source * old.capacities.get(window, 0) - self.rows[source].first_held(window)
                held = torch.tensor(tokens[row.first_held(window) :], dtype=torch.int64, device="cpu")
                sources.append(held + origin)
                targets.append(torch.arange(len(held), device="cpu") + i * capacity)
            source_slots, target_slots = torch.cat(sources), torch.cat(targets)
            if same:
                moved = source_slots != target_slots
                source_slots, target_slots = source_slots[moved], target_slots[moved]
            for layer in [i for i, kind in enumerate(self.windows) if kind == window and i in old.layers]:
                before = old.layers[layer] if keep_old else old.layers.pop(layer)  # never two whole caches at once
                source_slots, target_slots = source_slots.to(before[0].device), target_slots.to(before[0].device)
                for was_buffer, buffer in zip(before, new.buffers(layer, window, before[0], *before[0].shape[1:])):
                    buffer[target_slots] = was_buffer[source_slots]
        if not same:
            self.spares.give(old)
        self.rows, self.storage = rows, new

    def __del__(self) -> None:
        self.spares.give(self.storage)

    def __copy__(self) -> "KVCache":
        return copy.deepcopy(self)  # two owners of one storage would write over each other

    # transformers' interface

    def __repr__(self) -> str:
        return f"KVCache(rows={len(self.rows)}, length={self.width})"

    def __len__(self) -> int:
        return len(self.windows)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.width

    get_query_offset = get_seq_length

    @property
    def is_sliding(self) -> list[bool]:
        return [window is not None for window in self.windows]

    @property
    def is_linear(self) -> list[bool]:
        return [False] * len(self)

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.recording = True
        self.pin()

    def crop(self, tokens_to_remove: int) -> None:
        """A negative count removes that many columns; a positive one is the length to keep."""
        count = int(tokens_to_remove)
        self.crop_to(min(count, self.width) if count > 0 else max(self.width + count, 0))
        self.pin(on=self.recording)

    def reset(self) -> None:
        self.spares.give(self.storage)
        self.rows, self.width, self.storage = [], 0, Storage(0, {})

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        if self.rows:
            chosen = torch.arange(len(self.rows), device="cpu")[torch.as_tensor(indices).cpu()].tolist()
            self._rearrange([(i, range(len(self.rows[i]))) for i in chosen], [0] * len(chosen))

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices([i for i in range(len(self.rows)) for _ in range(repeats)])

    @property
    def layers(self) -> list[DynamicLayer]:
        self.become_dynamic()
        return self.layers

    def become_dynamic(self) -> None:
        """Lay the keys out by column, as stock does."""
        # Stock's sliding layer counts padding as part of the window, so it cannot hold a row with gaps.
        gapless = all(not row.columns or row.columns[0] + len(row) == self.width for row in self.rows)
        layers = []
        for index, window in enumerate(self.windows):
            layers.append(DynamicSlidingWindowLayer(sliding_window=window) if window and gapless else DynamicLayer())
            if window and gapless and self.recording:
                layers[-1].activate_past_recording()
            if self.width and index in self.storage.layers:
                layers[-1].update(*(self._by_column(buffer, window) for buffer in self.storage.layers[index]))
        self.spares.give(self.storage)
        if not gapless:
            self.first_held = [row.columns[row.dropped] if 0 < row.dropped < len(row) else 0 for row in self.rows]
        for name in ("windows", "recording", "spares", "rows", "width", "storage"):
            delattr(self, name)
        self.__class__ = DynamicCache
        self.__dict__.update(layers=layers, layer_class_to_replicate=None)

    def _by_column(self, buffer: Tensor, window: int | None) -> Tensor:
        heads, size = buffer.shape[1:]
        laid_out = buffer.new_zeros(len(self.rows), heads, self.width, size)
        for target, row, held in zip(laid_out, self.rows, buffer.unflatten(0, (len(self.rows), -1))):
            columns = [column for column in row.columns[row.first_held(window) :] if column < self.width]
            target[:, columns] = held[: len(columns)].transpose(0, 1)
        return laid_out
