"""The paged cache of transformers' continuous batching."""

from typing import TypedDict
from weakref import WeakKeyDictionary

from torch import Tensor
from transformers import Cache

from ..ops.spans import PagedSpans, Spans
from ..private import pages_of, update_paged_cache
from .context import Context, StoredContext, layer_type
from .storage import Storage, Window

# Recordings live as long as the storage that they were made over.
PAGED_STORAGE: WeakKeyDictionary[Cache, Storage] = WeakKeyDictionary()


class PagedBatch(TypedDict):
    """What comes along with the tokens, which are already packed."""

    cu_seq_lens_q: Tensor
    cu_seq_lens_k: Tensor | dict[str, Tensor]


class GatheredContext(Context):
    """The cache copies out the keys that each step sees."""

    def __init__(self, cache: Cache, windows: list[Window], batch: PagedBatch) -> None:
        queries = batch["cu_seq_lens_q"].diff().tolist()
        super().__init__(windows, {w: Spans(queries, _lengths(batch, w), w) for w in set(windows)})
        self.cache, self.batch = cache, batch

    def visible(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return update_paged_cache(self.cache, keys, values, layer, self.batch)


def _lengths(batch: PagedBatch, window: Window) -> list[int]:
    offsets = batch["cu_seq_lens_k"]
    return (offsets[layer_type(window)] if isinstance(offsets, dict) else offsets).diff().tolist()


def in_place_context(cache: Cache, windows: list[Window], batch: PagedBatch) -> Context | None:
    """None with sliding layers, whose new keys overwrite some that the step still needs."""
    layers = [found for index in range(len(windows)) if (found := pages_of(cache, index, batch))]
    if any(windows) or len(layers) < len(windows):
        return None
    storage = PAGED_STORAGE.setdefault(cache, Storage(0, {}))
    storage.layers = {i: (k.flatten(0, 1), v.flatten(0, 1)) for i, (k, v, _) in enumerate(layers)}
    queries, lengths = batch["cu_seq_lens_q"].diff().tolist(), _lengths(batch, None)
    keys, _, slots = layers[0]
    page = keys.shape[1]
    pages = [row[::page].tolist() for row in slots[: sum(lengths)].split(lengths)]
    is_decoding = all(length > count for length, count in zip(lengths, queries))
    spans: dict[Window, Spans] = {None: PagedSpans(queries, lengths, pages, page)}
    return StoredContext(windows, spans, storage, is_decoding)
