"""Which keys each piece of the packed queries sees."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

FEW_QUERIES = 16


class Tables(NamedTuple):
    """Spans as int32 tensors, all views of `whole` so that one copy updates a recorded step."""

    whole: Tensor
    query_offsets: Tensor  # [spans + 1]
    starts: Tensor  # [spans + 1]
    lengths: Tensor
    rows: Tensor  # cache row, and the span's bounds within that row
    row_starts: Tensor
    row_ends: Tensor
    slots: Tensor  # [tokens], where each query's own key goes
    # With a few queries in a piece, the first three again as if each were a piece of its own.
    single_offsets: Tensor
    single_starts: Tensor
    single_lengths: Tensor


class Spans:
    """Piece i has `queries[i]` tokens.

    Its keys are `lengths[i]` slots from `starts[i]`, and end with its own.

    A query sees the keys up to its own, at most `window` of them. With `capacity`, keys lie in
    cache rows of that many slots; without, the pieces' keys lie end to end.
    """

    def __init__(
        self,
        queries: list[int],
        lengths: list[int],
        window: int | None = None,
        starts: list[int] | None = None,
        capacity: int = 0,
    ) -> None:
        self.queries, self.lengths, self.window, self.capacity = queries, lengths, window, capacity
        self.starts = starts or [0, *accumulate(lengths)][:-1]
        self.end = max(map(sum, zip(self.starts, lengths)))
        self.placed: dict[torch.device, Tables] = {}

    @property
    def paging(self) -> tuple[int, int]:
        """How many of `starts` each piece has, and how many keys follow each of them."""
        return 1, 1 << 30

    @property
    def layout(self) -> tuple[int, ...]:
        """What a recorded step takes for granted."""
        return len(self.queries), self.queries[0], *self.paging

    def check(self, q: Tensor, keys: Tensor, values: Tensor) -> None:
        fits = len(q) == sum(self.queries) and min(self.starts) >= 0 and self.end <= len(keys)
        fits = fits and all(
            0 < queries <= length for queries, length in zip(self.queries, self.lengths)
        )
        fits = fits and q.shape[1] % keys.shape[1] == 0 and q.shape[2] == keys.shape[2]
        fits = (
            fits
            and keys.shape == values.shape
            and keys.stride() == values.stride()
            and keys.stride(2) == 1
        )
        if not (
            fits
            and q.dtype == keys.dtype == values.dtype
            and q.device == keys.device == values.device
        ):
            raise ValueError(
                f"{q.dtype} queries {tuple(q.shape)} do not fit "
                f"{keys.dtype} keys {tuple(keys.shape)}"
            )

    def columns(self) -> list[list[int]]:
        row_size = self.capacity or self.end
        row_starts = [start % row_size for start in self.starts]
        ends = [start + length for start, length in zip(self.starts, self.lengths)]
        return [
            [0, *accumulate(self.queries)],
            [*self.starts, self.end],
            self.lengths,
            [start // row_size for start in self.starts],
            row_starts,
            [start + length for start, length in zip(row_starts, self.lengths)],
            [
                slot
                for end, queries in zip(ends, self.queries)
                for slot in range(end - queries, end)
            ],
            *self._singles(ends),
        ]

    @property
    def has_few_queries(self) -> bool:
        return bool(self.capacity) and 1 < max(self.queries) <= FEW_QUERIES

    def _singles(self, ends: list[int]) -> list[list[int]]:
        if not self.has_few_queries:
            return [[], [], []]
        pieces = zip(self.starts, ends, self.queries)
        bounds = [
            (max(start, end - (self.window or end)), end)
            for start, last, queries in pieces
            for end in range(last - queries + 1, last + 1)
        ]
        starts, lengths = [start for start, _ in bounds], [end - start for start, end in bounds]
        return [list(range(len(bounds) + 1)), [*starts, self.end], lengths]

    def on(self, device: torch.device) -> Tables:
        if device not in self.placed:
            columns = self.columns()
            with torch.inference_mode(False):  # a recording overwrites them, in either mode
                whole = staged(columns, device).to(device, non_blocking=device.type == "cuda")
            self.placed[device] = Tables(whole, *whole.split([len(column) for column in columns]))
        return self.placed[device]

    def gather(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, "Spans"]:
        """The same keys laid end to end."""
        if not self.capacity:
            return keys, values, self
        pieces = [slice(start, start + length) for start, length in zip(self.starts, self.lengths)]
        keys, values = (torch.cat([tensor[piece] for piece in pieces]) for tensor in (keys, values))
        return keys, values, Spans(self.queries, self.lengths, self.window)


class PagedSpans(Spans):
    """The keys of each piece lie in pages of `page` slots, which begin at its `pages`."""

    def __init__(
        self, queries: list[int], lengths: list[int], pages: list[list[int]], page: int
    ) -> None:
        super().__init__(queries, lengths)
        self.pages, self.page = pages, page
        self.starts = [min(starts) for starts in pages]
        self.end = max(map(max, pages)) + page
        # A power of two, so that one recording serves many steps.
        self.most_pages = 1 << max(max(map(len, pages)) - 1, 15).bit_length()

    @property
    def paging(self) -> tuple[int, int]:
        return self.most_pages, self.page

    def slots(self, piece: int, first: int) -> list[int]:
        keys, pages = range(first, self.lengths[piece]), self.pages[piece]
        return [pages[key // self.page] + key % self.page for key in keys]

    def columns(self) -> list[list[int]]:
        starts = [n for pages in self.pages for n in pages + [0] * (self.most_pages - len(pages))]
        pasts = [length - queries for length, queries in zip(self.lengths, self.queries)]
        slots = [slot for piece, past in enumerate(pasts) for slot in self.slots(piece, past)]
        return [[0, *accumulate(self.queries)], starts, self.lengths, [], [], [], slots, [], [], []]

    def gather(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Spans]:
        slots = [slot for piece in range(len(self.pages)) for slot in self.slots(piece, 0)]
        return keys[slots], values[slots], Spans(self.queries, self.lengths)


def sent(numbers: list[int], device: torch.device) -> Tensor:
    """As int64 on `device`, without making the host wait."""
    return staged([numbers], device).to(device, non_blocking=device.type == "cuda").long()


def staged(columns: list[list[int]], device: torch.device) -> Tensor:
    """The numbers in host memory that `device` can fetch without making the host wait."""
    numbers = [number for column in columns for number in column]
    return torch.tensor(numbers, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
