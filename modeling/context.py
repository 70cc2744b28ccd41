"""Where a step's keys come from: nowhere but the step itself, our cache, one of stock's, or the paged one."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .cache import LOST_KEYS, KVCache
from .compat import update_paged_cache
from .runs import Run
from .spans import Spans, staged
from .weights import Heads


class Context:
    """Packed tokens with no cache. `spans` says what they see, for each window in use."""

    def __init__(self, positions: list[int], spans: dict[int | None, Spans]) -> None:
        self.positions, self.spans = positions, spans
        self._positions: Tensor | None = None

    @staticmethod
    def of(runs: list[Run], windows: list[int | None]) -> "Context":
        return Context(positions_of(runs), {window: compact_spans(runs, window) for window in set(windows)})

    def positions_on(self, device: torch.device) -> Tensor:
        if self._positions is None or self._positions.device != device:
            self._positions = staged([self.positions], device).to(device, non_blocking=device.type == "cuda")
        return self._positions

    def destination(self, layer: int, window: int | None, like: Tensor, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
        """Keys, values and the slots in them to which a fused kernel writes this step's."""
        keys, values = (like.new_empty(len(like), heads.keys, heads.size) for _ in "kv")
        return keys, values, torch.arange(len(like), dtype=torch.int32, device=like.device)

    def visible(self, layer: int, window: int | None, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """From the written `destination`, the keys and values that `spans` refers to."""
        return keys, values

    def extend(self, layer: int, window: int | None, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Both of the above, for keys and values that are already computed."""
        return self.visible(layer, window, k, v)


class OwnContext(Context):
    def __init__(self, cache: KVCache, runs: list[Run], rest: list[Run] | None = None) -> None:
        super().__init__(positions_of(runs), cache.append(runs, rest or ()))
        self.storage = cache.storage
        self.is_decoding = all(run.past for run in runs)

    def destination(self, layer: int, window: int | None, like: Tensor, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
        keys, values = self.storage.buffers(layer, window, like, heads.keys, heads.size)
        return keys, values, self.spans[window].on(like.device).slots

    def extend(self, layer: int, window: int | None, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.storage.buffers(layer, window, k, *k.shape[1:])
        slots = self.spans[window].on(k.device).slots
        keys[slots], values[slots] = k.to(keys.dtype), v.to(keys.dtype)
        return keys, values


class StockContext(Context):
    """Any cache with stock's `update`, which takes and returns [rows, heads, columns, size] with the padding in."""

    def __init__(self, cache: Any, runs: list[Run], windows: list[int | None], mask: Tensor, width: int) -> None:
        super().__init__(positions_of(runs), {window: compact_spans(runs, window) for window in set(windows)})
        self.cache, self.shape = cache, (len(mask), width)
        self.new = mask[:, -width:].nonzero(as_tuple=True)
        real, ranks = [row.nonzero()[:, 0] for row in mask], mask.cumsum(1)
        ends = [int(ranks[run.row, run.columns[-1]]) for run in runs]
        self.seen = {}
        for window, spans in self.spans.items():
            parts = [real[run.row][end - length : end] for run, end, length in zip(runs, ends, spans.lengths)]
            rows = torch.cat([torch.full_like(part, run.row) for run, part in zip(runs, parts)])
            columns = torch.cat(parts) - int(cache.get_mask_sizes(width, windows.index(window))[1])
            if columns.min() < 0:
                raise ValueError(LOST_KEYS)
            self.seen[window] = rows, columns

    def visible(self, layer: int, window: int | None, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        new = tuple(index.to(keys.device) for index in self.new)
        padded = (t.new_zeros(*self.shape, *t.shape[1:]).index_put(new, t).transpose(1, 2) for t in (keys, values))
        rows, columns = (index.to(keys.device) for index in self.seen[window])
        keys, values = (t[rows, :, columns].to(keys.dtype) for t in self.cache.update(*padded, layer, {}))
        return keys, values


class PagedContext(Context):
    """One batch of transformers' continuous batching, which arrives already packed."""

    def __init__(self, cache: Any, position_ids: Tensor, windows: list[int | None], batch: dict[str, Any]) -> None:
        queries, spans = batch["cu_seq_lens_q"].diff().tolist(), {}
        for window in set(windows):
            offsets = batch["cu_seq_lens_k"]
            if isinstance(offsets, dict):
                offsets = offsets["sliding_attention" if window else "full_attention"]
            spans[window] = Spans(queries, offsets.diff().tolist(), window)
        super().__init__(position_ids.flatten().tolist(), spans)
        self.cache, self.batch = cache, batch

    def visible(self, layer: int, window: int | None, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return update_paged_cache(self.cache, keys, values, layer, self.batch)


def positions_of(runs: list[Run]) -> list[int]:
    return [position for run in runs for position in run.positions]


def compact_spans(runs: list[Run], window: int | None) -> Spans:
    queries = [len(run.columns) for run in runs]
    pasts = [min(run.past, window - 1) if window else run.past for run in runs]
    return Spans(queries, [count + past for count, past in zip(queries, pasts)], window)


def make_room_for_gaps(cache: Any, real: Tensor, cached: int, windows: list[int | None]) -> None:
    """Stock's sliding layers count padding that follows a real token as part of the window, and so drop too much."""
    reach = max(window or 0 for window in windows)
    if not reach:
        return
    if (real[:, :-1] & ~real[:, 1:]).any():
        stop_sliding(cache)
    if not cached:
        vars(cache).pop("first_held", None)
    for row, first in zip(real[:, :cached], getattr(cache, "first_held", ())):
        if row[:first].any() and row[first:].sum() < reach - 1:
            raise ValueError(LOST_KEYS)


def stop_sliding(cache: Any) -> None:
    """Make the sliding layers of a stock cache keep every key from now on.

    What they already dropped becomes zeros, and the cache's `first_held` says for each row where the zeros end.
    """
    for index, layer in enumerate(cache.layers):
        if getattr(layer, "is_sliding", False):
            cache.layers[index] = DynamicLayer()
            if length := int(layer.get_seq_length()):
                held = [t[:, :, :length] for t in (layer.keys, layer.values)]
                cache.first_held = [length - held[0].shape[2]] * len(held[0])
                cache.layers[index].update(*(torch.nn.functional.pad(t, (0, 0, length - t.shape[2], 0)) for t in held))
