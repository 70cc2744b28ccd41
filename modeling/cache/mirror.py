"""Lets our loop run for a caller who holds a `StaticCache`."""

from transformers import Cache, StaticCache
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

from .conversion import copy_columns
from .kv_cache import KVCache
from .stock_caches import all_or_nothing, check_room
from .store import KeyStore


def is_plain_static(cache: Cache | None) -> bool:
    if cache is None or type(cache) is not StaticCache or cache.offloading:
        return False
    return all(type(layer) in (StaticLayer, StaticSlidingWindowLayer) for layer in cache.layers)


class Mirror(KVCache):
    """Holds what `original` holds, and passes each step on to it once that counts."""

    def __init__(self, original: StaticCache, store: KeyStore) -> None:
        self.original, self.store = original, store
        self.passed_on = store.width
        self.holds_documents = store.width > 0 and getattr(original, "holds_documents", False)

    @property
    def shown(self) -> Cache:
        return self.original

    def commit(self, width: int) -> None:
        check_room(self.original, width)
        if self.storage.layers:  # before the first real token, the keys have no shape
            with all_or_nothing(self.original, self.passed_on):
                copy_columns(self.store, range(self.passed_on, width), self.original.layers)
            self.passed_on = width
        self.original.holds_documents = self.holds_documents
        super().commit(width)
