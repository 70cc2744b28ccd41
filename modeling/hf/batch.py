"""One call's padded batch, taken through the layers in whichever layout the call allows."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import Cache

from ...configuration.configuration_common import CheckedConfig
from ..cache.context import (
    Context,
    OwnContext,
    StockContext,
    compact_spans,
    layer_type,
)
from ..cache.documents import Documents, fill_padding, find_documents, visible_keys
from ..cache.kv_cache import KVCache
from ..cache.paged import GatheredContext, PagedBatch, in_place_context
from ..cache.pieces import Padding, Piece, find_pieces, in_chunks, spread, token_count
from ..cache.stock_caches import all_or_nothing, check_room, prepare_stock_cache
from ..cache.storage import Window
from ..engine.engine import is_tracing
from ..engine.plan import Plan
from ..engine.step import AttentionKind, MaskedStep, Pass, Records
from ..layers.attention import angles_at
from .inputs import check_context, real_columns

Mask = Tensor | dict[str, Tensor] | None


def is_full_mask(mask: Mask) -> bool:
    """One that says what each query sees, and not only where the padding is."""
    return isinstance(mask, dict) or (mask is not None and mask.ndim == 4)


@dataclass(eq=False)
class Batch:
    config: CheckedConfig
    plan: Plan
    rope: nn.Module
    windows: list[Window]
    x: Tensor  # [rows, columns, width]
    positions: Tensor | None
    cache: Cache | None
    records: Records
    keep: slice | Tensor  # the columns whose outputs are wanted
    head: Callable[[Tensor], Tensor]  # what is made of their final hidden states

    def run(self, mask: Mask, document_starts: Tensor | None) -> Tensor:
        """[rows, kept columns, ...]. Fills `records` on the way."""
        if is_full_mask(mask):
            return self._under_given_masks(mask)
        assert not isinstance(mask, dict)
        if is_tracing():
            return self._masked(mask, document_starts)

        cache, (rows, width) = self.cache, self.x.shape[:2]
        cached = 0 if cache is None else int(cache.get_query_offset())
        is_static = getattr(cache, "is_compileable", False)
        check_room(cache, cached + width)
        is_real = real_columns(mask, rows, cached, width, may_be_longer=is_static)

        # Writing into our cache in place would cut the keys off from their gradients.
        if self.plan.kind.is_packed and not torch.is_grad_enabled() and cache is not None:
            held = is_real[:, :cached]
            own = KVCache.adopted(cache, self.windows, held, self.x.dtype, self.plan.spares())
            if own is not None:
                return self._on_own_cache(own, is_real, mask is not None, document_starts)
            if cached:
                self.plan.say_once(
                    f"this {type(cache).__name__} is copied from at every step, which is slower. "
                    "Leave the cache to generate(), or start from an empty DynamicCache."
                )
        # transformers also passes objects that only act like one.
        has_layers = isinstance(cache, Cache)
        if has_layers:
            prepare_stock_cache(cache, is_real, cached, self.windows)
        held = is_real[:, :cached].sum(1, keepdim=True)
        documents, pieces = self._pieces(is_real[:, cached:], held, cached, document_starts)
        if not pieces and cache is None:
            raise ValueError("the prompt is empty: attention_mask marks every token as padding")
        with all_or_nothing(cache, cached) if has_layers else nullcontext():
            if not (pieces and self.plan.kind.is_packed):
                return self._masked(mask, document_starts)
            if cache is None:
                return self._packed(
                    documents, Context(self.windows, compact_spans(pieces, self.windows))
                )
            return self._packed(
                documents, StockContext(cache, pieces, self.windows, is_real, width)
            )

    def run_paged(self, batch: PagedBatch) -> Tensor:
        assert self.positions is not None
        context = None
        if self.plan.kind == AttentionKind.NUMBA:
            context = in_place_context(self.cache, self.windows, batch)
        context = context or GatheredContext(self.cache, self.windows, batch)
        angles = angles_at(self.rope, self.positions, self.x.device)
        if isinstance(self.keep, Tensor):
            return self.head(self.plan.run(self.x, angles, Pass(context, self.keep.long())))
        return self._finish(self.plan.run(self.x, angles, Pass(context)))

    def _finish(self, hidden: Tensor) -> Tensor:
        tie_last_states(self.records, hidden, self.config)
        keep = self.keep.to(hidden.device) if isinstance(self.keep, Tensor) else self.keep
        return self.head(hidden[:, keep])

    def _documents(
        self, is_real: Tensor, held: Tensor, starts: Tensor | None, follows: bool
    ) -> Documents:
        positions = None if self.positions is None else self.positions.to(is_real.device)
        if starts is not None:  # offsets into the flattened batch
            offsets = torch.arange(is_real.numel(), device=is_real.device).view_as(is_real)
            starts = torch.isin(offsets, starts.to(is_real.device))
        return find_documents(is_real, held, positions, follows, starts)

    def _pieces(
        self, is_real: Tensor, held: Tensor, cached: int, starts: Tensor | None
    ) -> tuple[Documents, list[Piece]]:
        follows = bool(cached) and getattr(self.cache, "holds_documents", False)
        documents = self._documents(is_real, held, starts, follows)
        pieces = find_pieces(documents, cached)
        if not cached:
            check_context(max((len(piece.columns) for piece in pieces), default=0), self.config)
        if self.cache is not None:
            self.cache.holds_documents = follows or bool(documents.firsts[is_real].any())
        return documents, pieces

    # Packed tokens

    def _on_own_cache(
        self, cache: KVCache, is_real: Tensor, has_mask: bool, starts: Tensor | None
    ) -> Tensor:
        store, cached = cache.store, cache.store.width
        with cache.in_use():
            counts = store.open(len(is_real), is_real if has_mask else None)
            held = torch.tensor(counts, device="cpu")[:, None]
            documents, pieces = self._pieces(is_real[:, cached:], held, cached, starts)
            if not pieces:  # a chunk of a prompt can be all padding
                out = self._finish(torch.zeros_like(self.x))
            elif self.records or not self.plan.is_tokenwise:
                out = self._packed(documents, OwnContext(store, pieces))
            else:
                out = self._kept(
                    documents,
                    lambda x, angles, keep: self._in_chunks(cache, pieces, x, angles, keep),
                )
            cache.commit(is_real.shape[1])
        return out

    def _packed(self, documents: Documents, context: Context) -> Tensor:
        if self.plan.is_tokenwise and not self.records:
            return self._kept(
                documents, lambda x, angles, keep: self.plan.run(x, angles, Pass(context, keep))
            )
        padding, angles = (
            Padding(documents.is_real),
            angles_at(self.rope, documents.positions, self.x.device),
        )
        if not self.plan.is_tokenwise:  # whatever watches the modules expects the padded shape
            hidden = self.plan.run(self.x, angles, Pass(context, None, padding, self.records))
            return self._finish(padding.unpack(padding.pack(hidden)))
        x, angles = padding.pack(self.x)[None], padding.pack(angles)[None]
        hidden = self.plan.run(x, angles, Pass(context, records=self.records))
        for tensors in self.records.values():
            tensors.update({index: padding.unpack(tensor[0]) for index, tensor in tensors.items()})
        return self._finish(padding.unpack(hidden[0]))

    def _kept(
        self, documents: Documents, run: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    ) -> Tensor:
        """`run` the real tokens as one long row, without the work that `keep` makes needless."""
        padding, angles = (
            Padding(documents.is_real),
            angles_at(self.rope, documents.positions, self.x.device),
        )
        x, angles = padding.pack(self.x)[None], padding.pack(angles)[None]
        columns = range(self.x.shape[1])
        if isinstance(self.keep, slice) and columns[self.keep] == columns:
            return padding.unpack(self.head(run(x, angles, None)[0]))
        tokens, index = padding.select(self.keep)
        return spread(self.head(run(x, angles, tokens)[0]), index)

    def _in_chunks(
        self, cache: KVCache, pieces: list[Piece], x: Tensor, angles: Tensor, keep: Tensor | None
    ) -> Tensor:
        """A long prompt goes a chunk at a time, so that its activations do not grow with it."""
        size = self.plan.make_ops.prefill_chunk
        chunks, outputs = list(in_chunks(pieces, size)), []
        for i, chunk in enumerate(chunks):
            start, end = i * size, i * size + token_count(chunk)
            context = OwnContext(
                cache.store, chunk, [piece for later in chunks[i + 1 :] for piece in later]
            )
            wanted = None if keep is None else keep[(keep >= start) & (keep < end)] - start
            outputs.append(
                self.plan.run(x[:, start:end], angles[:, start:end], Pass(context, wanted))
            )
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    # Under masks

    def _columns(self) -> Tensor:
        cached = 0 if self.cache is None else self.cache.get_query_offset()
        return torch.arange(self.x.shape[1], device=self.x.device) + cached

    def _run_masked(self, positions: Tensor, masks: dict[Window, Tensor]) -> Tensor:
        angles = angles_at(self.rope, positions, self.x.device)
        step = MaskedStep(angles, self.plan.kind, self.windows, masks, self.cache, self.records)
        return self.plan.stack.run(self.x, step)

    def _under_given_masks(self, mask: Mask) -> Tensor:
        assert mask is not None
        masks = {w: mask[layer_type(w)] if isinstance(mask, dict) else mask for w in self.windows}
        positions = self._columns() if self.positions is None else self.positions
        return self._finish(self._run_masked(positions.view(-1, self.x.shape[1]), masks))

    def _masked(self, mask: Tensor | None, starts: Tensor | None) -> Tensor:
        cache, device, columns = self.cache, self.x.device, self._columns()
        rows, width = self.x.shape[:2]
        if mask is None:
            cached = 0 if cache is None else cache.get_query_offset()
            total = (
                cache.get_max_length()
                if cache is not None and isinstance(cached, Tensor)
                else cached + width
            )
            is_real = torch.ones(rows, total, dtype=torch.bool, device=device)
        else:
            is_real = mask.to(device).bool()
        counts = is_real.long().cumsum(1)
        is_new_real = is_real[:, columns]
        held = counts[:, columns[:1]] - is_new_real[:, :1].long()
        # A trace cannot note what the cache holds, so it allows for documents.
        follows = is_tracing() or getattr(cache, "holds_documents", False)
        documents = self._documents(is_new_real, held, starts, follows)

        ranks, masks = torch.where(is_real, counts - 1, -1), {}
        for window in dict.fromkeys(self.windows):
            length, offset = width, 0
            if cache is not None:
                length, offset = cache.get_mask_sizes(width, self.windows.index(window))
            key_columns = torch.arange(length, device=device) + offset
            inside = key_columns.clamp(max=is_real.shape[1] - 1)
            seen = visible_keys(
                documents, torch.where(key_columns == inside, ranks[:, inside], -1), window
            )
            # Padding sees itself, because a softmax over nothing is NaN.
            masks[window] = (seen | (~is_new_real[..., None] & (key_columns == columns[:, None])))[
                :, None
            ]
        hidden = self._run_masked(documents.positions, masks)
        return self._finish(hidden if mask is None else fill_padding(hidden, is_new_real))


def tie_last_states(records: Records, final: Tensor, config: CheckedConfig) -> None:
    """As in stock, the last of the hidden states is the one after the final norm."""
    states = records.get("hidden_states")
    if states and getattr(config, "tie_last_hidden_states", None) is not False:
        states[max(states)] = final
