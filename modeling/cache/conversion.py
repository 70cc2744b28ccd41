"""Moves keys between our store and stock's layers, which hold [rows, heads, columns, size]."""

from bisect import bisect_left

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .storage import Spares, Window
from .store import KeyStore, Row


def is_gapless(store: KeyStore) -> bool:
    return all(not row.columns or row.columns[0] + len(row) == store.width for row in store.rows)


def stock_layers(store: KeyStore) -> list[DynamicLayer]:
    store.fill_in()
    # Stock's sliding layer counts padding as part of the window, so it cannot hold a row with gaps.
    may_slide = is_gapless(store)
    layers = []
    for window in store.windows:
        layer = DynamicLayer()
        if window and may_slide:
            layer = DynamicSlidingWindowLayer(sliding_window=window)
            if store.keeps_past:
                layer.activate_past_recording()
        layers.append(layer)
    if store.width:
        copy_columns(store, range(store.width), layers)
    return layers


def copy_columns(store: KeyStore, columns: range, layers: list[DynamicLayer]) -> None:
    """Append to stock's layers. Padding, and keys that have left the window, become zeros."""
    places = {window: _places(store, columns, window) for window in store.storage.capacities}
    for index, buffers in store.storage.layers.items():
        slots, is_absent = places[store.windows[index]]
        slots = slots.to(buffers[0].device)
        pair = [buffer[slots] for buffer in buffers]
        if is_absent is not None:
            pair = [x.masked_fill_(is_absent.to(x.device), 0) for x in pair]
        layers[index].update(*(x.transpose(1, 2) for x in pair))


def _places(store: KeyStore, columns: range, window: Window) -> tuple[Tensor, Tensor | None]:
    """The slot of each row's columns, and which have none, if any."""
    table = [[-1] * len(columns) for _ in store.rows]
    for index, (row, slots) in enumerate(zip(store.rows, table)):
        held = row.first_held(window)
        origin = index * store.storage.capacities[window] - held
        first, end = (bisect_left(row.columns, n) for n in (columns.start, columns.stop))
        for token in range(max(first, held), end):
            slots[row.columns[token] - columns.start] = origin + token
    places = torch.tensor(table, device="cpu")
    return places, (places < 0)[..., None, None] if min(map(min, table)) < 0 else None


def store_from(
    cache: Cache, windows: list[Window], is_real: Tensor, dtype: torch.dtype, spares: Spares
) -> KeyStore | None:
    """The same content, or None if any would be lost. `is_real` is [rows, cached columns]."""
    store = KeyStore(windows, any(getattr(layer, "record_past", False) for layer in cache.layers))
    store.spares = spares
    if not (width := is_real.shape[1]):
        return store
    if len(cache.layers) != len(windows) or any(getattr(cache, "first_held", ())):
        return None
    if any(int(layer.get_seq_length()) != width for layer in cache.layers):
        return None
    is_sliding = (getattr(layer, "is_sliding", False) for layer in cache.layers)
    if any(window and not slides for window, slides in zip(windows, is_sliding)):
        return None  # such a layer keeps the keys that have left the window
    held = [(layer.keys[:, :, :width], layer.values[:, :, :width]) for layer in cache.layers]
    for window, (keys, values) in zip(windows, held):
        is_whole = keys.shape[2] >= min(width, window - 1 if window else width)
        is_alike = keys.shape == values.shape and (len(keys), keys.dtype) == (len(is_real), dtype)
        if not (is_whole and is_alike) or keys.requires_grad or values.requires_grad:
            return None

    keys = max((keys for keys, _ in held), key=lambda keys: keys.shape[2])
    is_hidden = ~is_real[:, width - keys.shape[2] :].to(keys.device)
    if keys.transpose(1, 2)[is_hidden].any():  # a later mask may show them again
        return None
    lost = width - min(keys.shape[2] for keys, _ in held)
    real_columns = [flags.nonzero()[:, 0].tolist() for flags in is_real]
    store.hold([Row(columns, bisect_left(columns, lost)) for columns in real_columns], width)
    if lost and not is_gapless(store):
        return None
    places = {window: _places(store, range(width), window)[0] for window in set(windows)}
    for index, (window, pair) in enumerate(zip(windows, held)):
        slots = places[window][:, width - pair[0].shape[2] :].to(pair[0].device)
        pair_by_column = [x.transpose(1, 2) for x in pair]
        for buffer, x in zip(
            store.storage.buffers(index, window, pair_by_column[0]), pair_by_column
        ):
            buffer[slots[slots >= 0]] = x[slots >= 0]
    return store
