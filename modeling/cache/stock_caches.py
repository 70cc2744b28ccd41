"""Keeps transformers' own caches right under gaps in the padding, drafts and interruptions."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from .storage import Window
from .store import LOST_KEYS


def prepare_stock_cache(cache: Cache, is_real: Tensor, cached: int, windows: list[Window]) -> None:
    """`is_real` covers the cached columns and the new ones."""
    if not cached:
        vars(cache).pop("first_held", None)
        vars(cache).pop("is_torn", None)
        if cache.layers and not cache.is_compileable:  # its config may not know of added layers
            cache.layers += [DynamicLayer() for _ in windows[len(cache.layers) :]]
    if getattr(cache, "is_torn", False):
        raise ValueError(
            "an interrupted call left this cache half written; start from an empty one"
        )
    if slides_wrongly(cache, is_real, windows):
        stop_sliding(cache)
    needed = max(filter(None, windows), default=cached + 1) - 1
    for row, first in zip(is_real[:, :cached], getattr(cache, "first_held", ())):
        if row[:first].any() and row[first:].sum() < needed:
            raise ValueError(LOST_KEYS)


def slides_wrongly(cache: Cache, is_real: Tensor, windows: list[Window]) -> bool:
    """Stock's sliding layers count padding that follows a real token as part of the window."""
    has_gaps = bool((is_real[:, :-1] & ~is_real[:, 1:]).any())
    slides = cache.is_sliding[: len(windows)]
    return any(slides) and (has_gaps or slides != [window is not None for window in windows])


def check_room(cache: Cache, length: int) -> None:
    is_bounded = getattr(cache, "is_compileable", False) and not any(cache.is_sliding)
    if is_bounded and length > cache.get_max_length():
        raise ValueError(f"the static cache holds {cache.get_max_length()} tokens, not {length}")


def stop_sliding(cache: Cache) -> None:
    """Make the sliding layers keep every key from now on.

    What they already dropped becomes zeros, and `first_held` says for each row where those end.
    """
    # Only a global layer knows how long a static cache is.
    is_static = cache.is_compileable and not all(cache.is_sliding)
    for index, layer in enumerate(cache.layers):
        if not getattr(layer, "is_sliding", False):
            continue
        whole = StaticLayer(cache.get_max_length()) if is_static else DynamicLayer()
        if length := int(layer.get_seq_length()):
            keys, values = layer.keys[:, :, :length], layer.values[:, :, :length]
            lost = length - keys.shape[2]
            cache.first_held = [lost] * len(keys)
            whole.update(F.pad(keys, (0, 0, lost, 0)), F.pad(values, (0, 0, lost, 0)))
        cache.layers[index] = whole


@contextmanager
def all_or_nothing(cache: Cache, cached: int) -> Iterator[None]:
    """A pass that fails between two layers is taken back, where the layers allow it."""
    sliding = {layer: vars(layer).copy() for layer in cache.layers if layer.is_sliding}
    try:
        yield
    except BaseException:
        for layer in cache.layers:
            if type(layer) is DynamicSlidingWindowLayer:
                vars(layer).update(sliding[layer])
            elif not layer.is_initialized:
                continue
            elif type(layer) is DynamicLayer:
                layer.keys, layer.values = (
                    t[:, :, :cached] if t.numel() else t for t in (layer.keys, layer.values)
                )
            elif type(layer) is StaticLayer:
                layer.cumulative_length.fill_(cached)
            else:
                cache.is_torn = True
        raise
