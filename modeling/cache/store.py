"""Keeps the keys of real tokens only, in buffers that are not copied at every step."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.spans import Spans
from .pieces import Piece
from .storage import Move, Spares, Storage, Window, bucket

LOST_KEYS = (
    "the sliding layers of this cache no longer hold the keys that this needs; "
    "start from an empty cache"
)
UNMASKED = "attention_mask shows cached tokens that an earlier mask hid, and their keys are gone"
SKIPPED = (
    "generate() left out the keys of the padding after a row's end, and its model has changed or "
    "gone since. Hide that padding with attention_mask, or read `layers` straight after generate()"
)


class Skipped(NamedTuple):
    """The padding that `generate()` put after a row's end, whose keys it did not compute."""

    column: int
    position: int
    token: int


@dataclass
class Row:
    """The tokens held for one row of the batch."""

    columns: list[int] = field(default_factory=list)
    dropped: int = 0  # how many of the first ones the sliding layers have let go
    pin: int | None = None  # a length that the row may yet be cut back to
    masked: tuple[int, ...] = ()  # columns whose keys were let go because a mask hid them
    skipped: Skipped | None = None

    def __len__(self) -> int:
        return len(self.columns)

    def first_held(self, window: Window) -> int:
        return self.dropped if window else 0

    def copy(self) -> "Row":
        return replace(self, columns=self.columns.copy())


def span_length(piece: Piece, window: Window) -> int:
    """How many keys a piece's tokens see between them, their own included."""
    return len(piece.columns) + (min(piece.past, window - 1) if window else piece.past)


class KeyStore:
    """Rows lie in buffers that grow in buckets.

    A sliding layer's row is a ring a little longer than the window. It wraps by moving its last
    window to the front, so every kernel can read a row's keys as one stretch.

    A step counts only once `commit` has moved `width` past it. `settle` undoes what has not
    counted.
    """

    def __init__(self, windows: list[Window], keeps_past: bool = False) -> None:
        self.windows = windows
        self.reach = max(filter(None, windows), default=0)
        self.keeps_past = keeps_past  # so that rejected drafts can be cropped
        self.rows: list[Row] = []
        self.width = 0  # columns seen, padding included: stock's sequence length
        self.storage = Storage(0, {})
        self.spares = Spares()
        self.move: Move | None = None
        self.way_back: tuple[list[Row], Storage] | None = None
        # Appends the keys of a row's skipped columns up to an end, and says whether it could.
        self.compute_skipped: Callable[[KeyStore, int, int], bool] | None = None
        self.lock = threading.RLock()  # another thread may be copying the cache

    def __del__(self) -> None:
        self.spares.give(self.storage, is_last=True)

    def hold(self, rows: list[Row], width: int) -> None:
        """Start from these rows, whose keys the caller then writes."""
        room = [0] * len(rows)
        capacities = {window: self._capacity(rows, window, room) for window in set(self.windows)}
        self.rows, self.width, self.storage = rows, width, self.spares.take(len(rows), capacities)
        self.pin(on=self.keeps_past)

    def fill_in(self, mask: Tensor | None = None) -> None:
        """Compute the skipped keys, as far as `mask` shows any. The others count as masked."""
        for index in range(len(self.rows)):
            if (skipped := self.rows[index].skipped) is None:
                continue
            end = self.width
            if mask is not None:
                shown = mask[index, skipped.column : end].nonzero()
                end = skipped.column + (int(shown[-1]) + 1 if len(shown) else 0)
            compute = self.compute_skipped
            if end > skipped.column and not (compute and compute(self, index, end)):
                raise ValueError(SKIPPED)
            row = self.rows[index]
            absent = range(max(row.columns[-1] + 1, skipped.column), self.width)
            row.masked, row.skipped = (*row.masked, *absent), None

    def open(self, rows: int, mask: Tensor | None = None) -> list[int]:
        """Begin a call, and count each row's tokens. Those that `mask` now hides are forgotten."""
        with self.lock:
            self.settle()
            if not self.width:
                self.rows = [Row(pin=0 if self.keeps_past else None) for _ in range(rows)]
            if len(self.rows) != rows:
                raise ValueError(f"the cache holds {len(self.rows)} rows, but the input has {rows}")
            self.fill_in(mask)
            kept = [] if mask is None else [flags[r.columns] for flags, r in zip(mask, self.rows)]
            for i, row in enumerate(self.rows):
                if row.masked and (mask is None or mask[i, row.masked].any()):
                    raise ValueError(UNMASKED)
            if not all(flags.all() for flags in kept):
                for row, flags in zip(self.rows, kept):
                    row.masked += tuple(compress(row.columns, (~flags).tolist()))
                picks = [(i, flags.nonzero()[:, 0].tolist()) for i, flags in enumerate(kept)]
                self._rearrange(picks)
            if not self.keeps_past:
                self.pin(on=False)
            return [len(row) for row in self.rows]

    def append(self, pieces: list[Piece], later: Sequence[Piece] = ()) -> dict[Window, Spans]:
        """Make room for the pieces, and say what they see. `later` ones follow in the same call."""
        with self.lock:
            if later and self.way_back is None:
                self._keep_way_back()
            room = self._count(pieces)
            if not all(self._fits(window, room) for window in set(self.windows)):
                picks = [(i, range(len(row))) for i, row in enumerate(self.rows)]
                self._rearrange(picks, room, self._count(later))
            ends = []
            for piece in pieces:
                self.rows[piece.row].columns += piece.columns
                ends.append(len(self.rows[piece.row]))
            return {window: self._spans(pieces, ends, window) for window in self.storage.capacities}

    def commit(self, width: int) -> None:
        with self.lock:
            self.width, self.way_back = width, None

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Steps that are all taken back, so the sliding layers must keep what came before them."""
        unpinned = [index for index, row in enumerate(self.rows) if row.pin is None]
        self.pin(unpinned)
        yield
        self.settle()
        self.pin(unpinned, on=False)

    def settle(self) -> None:
        """Finish or undo whatever an interrupted call left half done."""
        with self.lock:
            self._finish_move()
            if self.way_back is not None:
                rows, sliding = self.way_back
                storage = Storage(len(rows), self.storage.capacities | sliding.capacities)
                storage.layers = self.storage.layers | sliding.layers
                self.rows, self.storage, self.way_back = rows, storage, None
            for row in self.rows:
                if row.skipped and row.skipped.column > self.width:
                    row.skipped = None
                end = row.skipped.column if row.skipped else self.width
                del row.columns[bisect_left(row.columns, end) :]
                row.dropped = min(row.dropped, len(row))
                row.masked = tuple(column for column in row.masked if column < self.width)

    def crop(self, width: int) -> None:
        with self.lock:
            self.settle()
            for row in self.rows:
                length = bisect_left(row.columns, width)
                if length and row.dropped and length - self.reach + 1 < row.dropped:
                    raise ValueError(LOST_KEYS)
            self.width = width
            self.settle()
            self.pin(on=self.keeps_past)

    def select(self, rows: list[int]) -> None:
        with self.lock:
            self.settle()
            self._rearrange([(i, range(len(self.rows[i]))) for i in rows])

    def pin(self, rows: Iterable[int] | None = None, on: bool = True) -> None:
        """Keep enough keys to return to where these rows are now."""
        for row in self.rows if rows is None else [self.rows[i] for i in rows]:
            row.pin = bisect_left(row.columns, self.width) if on else None

    def copy(self) -> "KeyStore":
        """What has counted so far, in memory of its own."""
        with self.lock:
            self._finish_move()
            twin = KeyStore(self.windows, self.keeps_past)
            twin.rows = [row.copy() for row in self.rows]
            twin.width, twin.storage = self.width, self.storage.copy()
            twin.compute_skipped = self.compute_skipped
            if self.way_back is not None:
                rows, sliding = self.way_back
                twin.way_back = [row.copy() for row in rows], sliding.copy()
        twin.settle()
        return twin

    def __getstate__(self) -> tuple[list[Window], bool, list[Row], int, Storage]:
        """A copy, because sending a tensor to another process moves its memory."""
        twin = self.copy()
        with suppress(ValueError):  # whoever needs those keys will be told
            twin.fill_in()
        return twin.windows, twin.keeps_past, twin.rows, twin.width, twin.storage

    def __setstate__(self, state: tuple[list[Window], bool, list[Row], int, Storage]) -> None:
        windows, keeps_past, rows, width, storage = state
        KeyStore.__init__(self, windows, keeps_past)
        is_read_only = any(buffer.is_inference() for buffer in storage.tensors)
        self.rows, self.width = rows, width
        self.storage = storage.copy() if is_read_only else storage

    def __deepcopy__(self, memo: object) -> "KeyStore":
        return self.copy()

    def _keep_way_back(self) -> None:
        """A prompt in several chunks wraps the sliding layers past the keys it started from."""
        if self.reach and self.width:
            sliding = self.storage.copy([i for i, window in enumerate(self.windows) if window])
            sliding.capacities.pop(None, None)
            self.way_back = [row.copy() for row in self.rows], sliding

    def _count(self, pieces: Sequence[Piece]) -> list[int]:
        counts = [0] * len(self.rows)
        for piece in pieces:
            counts[piece.row] += len(piece.columns)
        return counts

    def _spans(self, pieces: list[Piece], ends: list[int], window: Window) -> Spans:
        capacity = self.storage.capacities[window]
        lengths = [span_length(piece, window) for piece in pieces]
        starts = []
        for piece, end, length in zip(pieces, ends, lengths):
            first = end - length - self.rows[piece.row].first_held(window)
            if first < 0:
                raise ValueError(LOST_KEYS)
            starts.append(piece.row * capacity + first)
        return Spans([len(piece.columns) for piece in pieces], lengths, window, starts, capacity)

    def _fits(self, window: Window, room: list[int]) -> bool:
        if self.storage.rows != len(self.rows):
            return False
        capacity = self.storage.capacities[window]
        is_unpinned = all(row.pin is None for row in self.rows)
        if window and is_unpinned and capacity > bucket(bucket(window + max(room))):
            return False  # it grew for a long prompt
        return _needed(self.rows, window, room) <= capacity

    def _rearrange(
        self,
        picks: Sequence[tuple[int, Sequence[int]]],
        room: Sequence[int] = (),
        later: Sequence[int] = (),
    ) -> None:
        """Rebuild the rows, each from some tokens of an old one. Sliding layers wrap here."""
        rows = [self._picked(self.rows[source], tokens) for source, tokens in picks]
        room, later = room or [0] * len(rows), later or [0] * len(rows)
        in_all = [now + then for now, then in zip(room, later)]
        capacities = {w: self._capacity(rows, w, room if w else in_all) for w in set(self.windows)}
        old = self.storage
        stays = (old.rows, old.capacities) == (len(rows), capacities)
        new = old if stays else self.spares.take(len(rows), capacities)

        slots = {}
        for window, capacity in new.capacities.items():
            sources, targets = [], []
            for i, ((source, tokens), row) in enumerate(zip(picks, rows)):
                origin = source * old.capacities.get(window, 0) - self.rows[source].first_held(
                    window
                )
                held = torch.tensor(
                    tokens[row.first_held(window) :], dtype=torch.long, device="cpu"
                )
                sources.append(held + origin)
                targets.append(torch.arange(len(held), device="cpu") + i * capacity)
            pairs = torch.stack([torch.cat(sources), torch.cat(targets)])
            pairs = pairs[:, pairs[0] != pairs[1]] if stays else pairs
            slots[window] = pairs[0], pairs[1]

        frees_old = not stays and not self.spares.wants(old)
        move = Move(old, new, self.windows, slots, frees_old)
        self.rows, self.storage, self.move = rows, new, move
        self._finish_move()
        if not stays:
            self.spares.give(old)

    def _finish_move(self) -> None:
        if self.move is not None:
            self.move.finish()
            self.move = None

    def _picked(self, row: Row, tokens: Sequence[int]) -> Row:
        dropped = bisect_left(tokens, row.dropped)
        if self.reach:
            shortest = len(tokens) if row.pin is None else min(len(tokens), row.pin)
            dropped = max(dropped, shortest - self.reach + 1)
        return replace(row, columns=[row.columns[i] for i in tokens], dropped=dropped)

    def _capacity(self, rows: list[Row], window: Window, room: Sequence[int]) -> int:
        needed, current = _needed(rows, window, room), self.storage.capacities.get(window, 0)
        is_roomy = needed <= current and (not window or needed < window)
        return (
            current if is_roomy and current <= bucket(bucket(needed)) else bucket(needed, len(rows))
        )


def _needed(rows: list[Row], window: Window, room: Sequence[int]) -> int:
    return max(len(row) - row.first_held(window) + new for row, new in zip(rows, room))
