"""The keys of texts that were read before, and the way between them and a batch's cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor
from transformers import DynamicCache

from ..modeling.cache.kv_cache import KVCache
from ..modeling.cache.storage import Spares, Window
from ..modeling.cache.store import KeyStore, Row


class Prefix(NamedTuple):
    tokens: np.ndarray
    dropped: int  # how many of the first ones the sliding layers have let go
    layers: list[list[Tensor]]  # keys and values, [tokens, heads, size]; there may be more

    @classmethod
    def of(cls, store: KeyStore, index: int, text: Sequence[int]) -> "Prefix":
        """A copy of one row, as far as it holds `text`."""
        row, layers = store.rows[index], []
        length = min(len(row), len(text))
        for layer, window in enumerate(store.windows):
            first = index * store.storage.capacities[window]
            held = slice(first, first + max(length - row.first_held(window), 0))
            layers.append([buffer[held].clone() for buffer in store.storage.layers[layer]])
        return cls(np.array(text[:length]), row.dropped, layers)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for pair in self.layers for tensor in pair)

    def shared_with(self, text: np.ndarray) -> int:
        length = min(len(self.tokens), len(text))
        return int(np.append(self.tokens[:length] != text[:length], True).argmax())


NOTHING = Prefix(np.empty(0, np.int64), 0, [])


class Prefixes:
    """Those used longest ago go first."""

    def __init__(self, budget: int, windows: list[Window]) -> None:
        self.budget, self.reach = budget, max(filter(None, windows), default=0)
        self.kept: list[Prefix] = []

    def best_for(self, prompt: list[int]) -> Prefix:
        """It leaves out the prompt's last token, whose logits are needed."""
        text = np.array(prompt[:-1])
        lengths = [self._usable(prefix, text) for prefix in self.kept]
        if not any(lengths):
            return NOTHING
        self.kept.append(self.kept.pop(lengths.index(max(lengths))))
        return self.kept[-1]._replace(tokens=text[: max(lengths)])

    def add(self, new: Prefix) -> None:
        if new.nbytes > self.budget:
            return
        self.kept = [old for old in self.kept if self._usable(new, old.tokens) < len(old.tokens)]
        self.kept.append(new)
        excess = sum(prefix.nbytes for prefix in self.kept) - self.budget
        while excess > 0:
            excess -= self.kept.pop(0).nbytes

    def _usable(self, prefix: Prefix, text: np.ndarray) -> int:
        length = prefix.shared_with(text)
        return 0 if prefix.dropped and length - self.reach + 1 < prefix.dropped else length


def cache_of(prefixes: Sequence[Prefix], windows: list[Window], spares: Spares) -> KVCache:
    """A row for each, padded on the left."""
    store, width = KeyStore(windows), max(len(prefix.tokens) for prefix in prefixes)
    store.spares = spares
    if width:
        store.hold(
            [Row(list(range(width - len(p.tokens), width)), p.dropped) for p in prefixes], width
        )
    for index, (prefix, row) in enumerate(zip(prefixes, store.rows)):
        for layer, (window, pair) in enumerate(zip(windows, prefix.layers)):
            first, count = (
                index * store.storage.capacities[window],
                len(row) - row.first_held(window),
            )
            for buffer, tensor in zip(store.storage.buffers(layer, window, pair[0]), pair):
                buffer[first : first + count] = tensor[:count]
    return KVCache.around(DynamicCache(), store)
