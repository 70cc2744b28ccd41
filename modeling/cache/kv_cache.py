"""Our key store behind transformers' cache interface."""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .conversion import is_gapless, stock_layers, store_from
from .storage import Spares, Storage, Window
from .store import KeyStore

EDITED = "the cache's layers were edited while the model was using it; edit them between calls"
# By the `id` of each cache that a caller gave to a running `generate()`, that call's thread.
GENERATING: dict[int, int] = {}


@contextmanager
def given_to_generate(cache: Cache | None) -> Iterator[None]:
    GENERATING[id(cache)] = threading.get_ident()
    try:
        yield
    finally:
        GENERATING.pop(id(cache), None)


class KVCache(DynamicCache):
    """A `DynamicCache` becomes one of these when the model uses it.

    When other code asks for its `layers`, it turns back into a `DynamicCache` with the same
    content, so it can be read and edited like stock's. While the model uses it, they get a copy.
    """

    is_compileable = False
    is_croppable = True
    store: KeyStore
    is_in_use = False
    is_reused = False  # by assisted generation, whose first pass then leaves out what is cached
    lent: tuple[list[DynamicLayer], list[Tensor]] | None = None  # the copy, and what it held

    @classmethod
    def adopted(
        cls,
        cache: Cache | None,
        windows: list[Window],
        is_real: Tensor,
        dtype: torch.dtype,
        spares: Spares,
    ) -> "KVCache | None":
        """The same object as one of ours, if it can be. `is_real` is [rows, cached columns]."""
        if isinstance(cache, cls):
            if cache.store.windows != windows:
                if cache.store.width:
                    raise ValueError("this cache was filled by a model with other layers")
                cache.store = KeyStore(windows, cache.store.keeps_past)
            if not cache.storage.layers:  # another plan's storage may have another dtype or device
                cache.store.spares = spares
            return cache
        if cache is None or type(cache) is not DynamicCache or cache.offloading:
            return None
        if any(type(x) not in (DynamicLayer, DynamicSlidingWindowLayer) for x in cache.layers):
            return None
        store = store_from(cache, windows, is_real, dtype, spares)
        return None if store is None else cls.around(cache, store)

    @classmethod
    def around(cls, cache: DynamicCache, store: KeyStore) -> "KVCache":
        cache.store = store
        cache.__class__ = cls
        vars(cache)["layers"] = []  # the property hides them, but they would stay in memory
        return cache

    @property
    def shown(self) -> Cache:
        """What the caller knows this cache as."""
        return self

    @contextmanager
    def in_use(self) -> Iterator[None]:
        was_in_use, self.is_in_use = self.is_in_use, True
        try:
            yield
            self._take_back()
        finally:
            self.is_in_use, self.lent = was_in_use, None

    def commit(self, width: int) -> None:
        """Make the steps up to this column count."""
        self._take_back()
        self.store.commit(width)

    def _take_back(self) -> None:
        lent, self.lent = self.lent, None
        if lent is None:
            return
        now, before = _tensors(lent[0]), lent[1]
        if len(now) != len(before) or not all(map(_is_same, now, before)):
            raise ValueError(EDITED)

    @property
    def storage(self) -> Storage:
        return self.store.storage

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key not in ("is_in_use", "lent")}

    def __copy__(self) -> "KVCache":
        return copy.deepcopy(self)  # two owners of one storage would write over each other

    # transformers' interface

    def __repr__(self) -> str:
        return f"KVCache(rows={len(self.store.rows)}, length={self.store.width})"

    def __len__(self) -> int:
        return len(self.store.windows)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.store.width

    get_query_offset = get_seq_length

    @property
    def is_sliding(self) -> list[bool]:
        return [window is not None for window in self.store.windows]

    @property
    def is_linear(self) -> list[bool]:
        return [False] * len(self)

    def activate_past_recording(self, **kwargs: object) -> None:
        self.store.keeps_past = True
        self.store.pin()

    def crop(self, tokens_to_remove: int) -> None:
        """A negative count removes that many columns; a positive one is the length to keep."""
        count, width = int(tokens_to_remove), self.store.width
        self.store.crop(min(count, width) if count > 0 else max(width + count, 0))

    def reset(self) -> None:
        self.store = KeyStore(self.store.windows, self.store.keeps_past)

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        if rows := len(self.store.rows):
            chosen = torch.arange(rows, device="cpu")[torch.as_tensor(indices, device="cpu")]
            self.store.select(chosen.tolist())

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices([i for i in range(len(self.store.rows)) for _ in range(repeats)])

    @property
    def layers(self) -> list[DynamicLayer]:
        store = self.store
        with store.lock:
            if GENERATING.get(id(self)) not in (None, threading.get_ident()):
                return stock_layers(store.copy())
            if self.is_in_use:
                if self.lent is None:
                    layers = stock_layers(store.copy())
                    self.lent = layers, [tensor.clone() for tensor in _tensors(layers)]
                return self.lent[0]
            store.settle()
            self.__dict__.update(layers=stock_layers(store), layer_class_to_replicate=None)
            self.__dict__.pop("first_held", None)
            if not is_gapless(store):
                self.first_held = [
                    r.columns[r.dropped] if 0 < r.dropped < len(r) else 0 for r in store.rows
                ]
            self.__class__ = DynamicCache
            del self.store
            return self.layers


def _tensors(layers: list[DynamicLayer]) -> list[Tensor]:
    return [t for layer in layers if layer.is_initialized for t in (layer.keys, layer.values)]


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.to(b), b, rtol=0, atol=0, equal_nan=True)
