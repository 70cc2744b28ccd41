"""Where a step's keys come from: the step alone, our cache, or one of stock's."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import Cache

from ..ops.spans import Spans
from ..ops.weights import Destination
from .pieces import Piece
from .storage import Storage, Window
from .store import LOST_KEYS, KeyStore, span_length


class Context:
    """Packed tokens with no cache.

    `spans` says what they see, for each of the layers' `windows`.
    """

    def __init__(self, windows: list[Window], spans: dict[Window, Spans]) -> None:
        self.windows, self.spans = windows, spans

    def spans_of(self, layer: int) -> Spans:
        return self.spans[self.windows[layer]]

    def destination(self, layer: int, k: Tensor) -> Destination:
        """Where a kernel is to write this step's keys and values."""
        slots = torch.arange(len(k), dtype=torch.int32, device=k.device)
        return Destination(k.new_empty(k.shape), k.new_empty(k.shape), slots)

    def visible(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """From the written `destination`, the keys and values that `spans` refers to."""
        return keys, values

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Both of the above, for keys and values that are already computed."""
        return self.visible(layer, k, v)


class StoredContext(Context):
    """Keys are written and read where they lie, so a decode step can be recorded."""

    def __init__(
        self, windows: list[Window], spans: dict[Window, Spans], storage: Storage, is_decoding: bool
    ) -> None:
        super().__init__(windows, spans)
        self.storage, self.is_decoding = storage, is_decoding

    def destination(self, layer: int, k: Tensor) -> Destination:
        keys, values = self.storage.buffers(layer, self.windows[layer], k)
        return Destination(keys, values, self.spans_of(layer).on(k.device).slots)

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values, slots = self.destination(layer, k)
        keys[slots], values[slots] = k.to(keys.dtype), v.to(keys.dtype)
        return keys, values


class OwnContext(StoredContext):
    def __init__(self, store: KeyStore, pieces: list[Piece], later: Sequence[Piece] = ()) -> None:
        spans = store.append(pieces, later)
        super().__init__(store.windows, spans, store.storage, all(piece.past for piece in pieces))


class StockContext(Context):
    """Any cache with stock's `update`, which takes and gives [rows, heads, columns, size]."""

    def __init__(
        self, cache: Cache, pieces: list[Piece], windows: list[Window], is_real: Tensor, width: int
    ) -> None:
        super().__init__(windows, compact_spans(pieces, windows))
        self.cache, self.shape = cache, (len(is_real), width)
        self.new = is_real[:, -width:].nonzero(as_tuple=True)
        real_columns, counts = [row.nonzero()[:, 0] for row in is_real], is_real.cumsum(1)
        self.seen = {}
        for window, spans in self.spans.items():
            rows, columns = [], []
            for piece, length in zip(pieces, spans.lengths):
                end = int(counts[piece.row, piece.columns[-1]])
                columns.append(real_columns[piece.row][end - length : end])
                rows.append(torch.full_like(columns[-1], piece.row))
            _, offset = cache.get_mask_sizes(width, windows.index(window))
            self.seen[window] = torch.cat(rows), torch.cat(columns) - int(offset)
            if self.seen[window][1].min() < 0:
                raise ValueError(LOST_KEYS)

    def visible(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        new = tuple(index.to(keys.device) for index in self.new)
        rows, columns = (index.to(keys.device) for index in self.seen[self.windows[layer]])

        def padded(x: Tensor) -> Tensor:
            return x.new_zeros(*self.shape, *x.shape[1:]).index_put(new, x).transpose(1, 2)

        held = self.cache.update(padded(keys), padded(values), layer, {})
        keys, values = (x[rows, :, columns].to(keys.dtype) for x in held)
        return keys, values


def layer_type(window: Window) -> str:
    return "sliding_attention" if window else "full_attention"


def compact_spans(pieces: list[Piece], windows: list[Window]) -> dict[Window, Spans]:
    """For keys that lie end to end."""
    queries = [len(piece.columns) for piece in pieces]
    return {w: Spans(queries, [span_length(p, w) for p in pieces], w) for w in set(windows)}
