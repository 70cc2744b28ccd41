"""One call's padded batch, taken through a decoder in whichever layout the call allows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .backend import is_tracing
from .cache import KVCache
from .cache_storage import Spares
from .context import Context, OwnContext, PagedContext, StockContext, make_room_for_gaps
from .inputs import check_context, host_mask
from .ops import Ops
from .runs import History, Padding, Run, find_runs, in_chunks, spread, token_count
from .step import MaskedStep, PackedStep, causal_masks

Records = dict[str, list[Tensor]]  # hidden_states, attentions and router_logits, if the caller asked for them
Head = Callable[[Tensor], Tensor]


class Batch:
    def __init__(
        self, decoder: Any, x: Tensor, mask: Any, positions: Tensor | None, cache: Any, records: Records, rest: Any
    ) -> None:
        self.decoder, self.x, self.mask, self.positions, self.cache = decoder, x, mask, positions, cache
        self.records, self.rest, self.windows = records, rest, decoder.config.windows
        self.rows, self.width = x.shape[:2]
        self.is_paged = "read_index" in rest
        self.has_full_mask = not self.is_paged and (isinstance(mask, dict) or getattr(mask, "ndim", 2) == 4)
        if not self.is_paged and rest.get("is_causal") is False:
            raise ValueError("is_causal=False is not implemented; pass a 4D attention_mask")
        obstacles = {
            "the mask is 4D": self.has_full_mask,
            "attention weights were asked for": "attentions" in records,
            "router logits were asked for": "router_logits" in records,
        }
        self.route = decoder.engine.choose(decoder, x, next(filter(obstacles.get, obstacles), None))
        if "attentions" in records:
            self.route.attention = "eager"

    def run(self, keep: slice | Tensor, head: Head) -> Tensor:
        """`head` of the final hidden states, [rows, kept columns, ...]. Fills `records` on the way."""
        if self.is_paged:
            return self._paged(keep, head)
        if self.route.is_packed and not self.has_full_mask and not is_tracing():
            return self._packed(keep, head)
        return self._finish(self._masked(), keep, head)

    def _finish(self, hidden: Tensor, keep: slice | Tensor, head: Head) -> Tensor:
        if "hidden_states" in self.records:
            self.records["hidden_states"].append(hidden)
        return head(hidden[:, keep.to(hidden.device) if isinstance(keep, Tensor) else keep])

    def _paged(self, keep: slice | Tensor, head: Head) -> Tensor:
        assert self.positions is not None
        self.records.clear()
        self.route.attention = self.route.attention if self.route.is_packed else "sdpa"
        context = PagedContext(self.cache, self.positions, self.windows, self.rest)
        if isinstance(keep, Tensor):
            return head(self.decoder.run(self.x[0], context, self.route, keep.long())[None])
        return head(self.decoder.run(self.x[0], context, self.route)[None, keep])

    def _padding_mask(self) -> tuple[int, Tensor | None]:
        """How many columns are cached, and the mask over those and the new ones."""
        cached = 0 if self.cache is None else int(self.cache.get_query_offset())
        is_static = getattr(self.cache, "is_compileable", False)
        if is_static and cached + self.width > self.cache.get_max_length() and not any(self.cache.is_sliding):
            raise ValueError(f"the static cache holds {self.cache.get_max_length()} tokens, not {cached + self.width}")
        return cached, host_mask(self.mask, self.rows, cached, self.width, may_be_longer=is_static)

    def _packed(self, keep: slice | Tensor, head: Head) -> Tensor:
        cached, mask = self._padding_mask()
        new_mask = None if mask is None or mask[:, cached:].all() else mask[:, cached:]
        # Writing into our cache in place would cut the keys off from their gradients.
        is_own = not torch.is_grad_enabled() and KVCache.can_adopt(self.cache)
        history = self._open_own_cache(mask) if is_own else self._history(cached, mask)
        starts = self.rest.get("cu_seq_lens_q")
        starts = () if starts is None else set(starts.tolist())
        runs = find_runs(new_mask, self.positions, self.width, cached, history, starts)
        if not cached:
            check_context(max((len(run.columns) for run in runs), default=0), self.decoder.config)
        if not runs and not is_own:
            raise ValueError("the prompt is empty: attention_mask marks every token as padding")

        padding = Padding(new_mask, self.rows, self.width)
        if not runs:  # a chunk of a prompt can be all padding
            out = self._finish(torch.zeros_like(self.x), keep, head)
        elif self.records or not (self.route.tokenwise or self.route.runner):
            context = OwnContext(self.cache, runs) if is_own else self._stock_context(runs, cached, mask)
            out = self._finish(self._every_state(context, padding), keep, head)
        else:
            everything = isinstance(keep, slice) and len(range(self.width)[keep]) == self.width
            tokens, index = (None, None) if everything else padding.select(keep)
            x = padding.pack(self.x)
            if is_own:
                hidden = self._in_chunks(x, runs, tokens)
            else:
                hidden = self.decoder.run(x, self._stock_context(runs, cached, mask), self.route, tokens)
            out = padding.unpack(head(hidden)) if index is None else spread(head(hidden), index)
        if is_own:
            self.cache.width += self.width
        return out

    def _open_own_cache(self, mask: Tensor | None) -> list[History]:
        cache = KVCache.adopt(self.cache, self.windows)
        if not cache.storage.layers:  # storage that another route filled may have another dtype or device
            cache.spares = self.route.runner.spares if self.route.runner else Spares()
        return cache.open(self.rows, mask)

    def _history(self, cached: int, mask: Tensor | None) -> list[History]:
        held = [cached] * self.rows if mask is None else mask[:, :cached].sum(1).tolist()
        return [History(count, count) for count in held]

    def _stock_context(self, runs: list[Run], cached: int, mask: Tensor | None) -> Context:
        if self.cache is None:
            return Context.of(runs, self.windows)
        real = torch.ones(self.rows, cached + self.width, dtype=torch.bool, device="cpu") if mask is None else mask
        make_room_for_gaps(self.cache, real, cached, self.windows)
        return StockContext(self.cache, runs, self.windows, real, self.width)

    def _every_state(self, context: Context, padding: Padding) -> Tensor:
        """One pass that someone watches, through `records` or through hooks, which expect the padded shape."""
        if not (self.route.tokenwise or self.route.runner):
            positions = padding.unpack(context.positions_on(self.x.device))
            step = PackedStep(context, self.route.attention, padding)
            return padding.unpack(padding.pack(self.decoder.run_modules(self.x, positions, step, self.records)))
        hidden = self.decoder.run(padding.pack(self.x), context, self.route, None, self.records)
        for name, tensors in self.records.items():
            unpacked = [padding.unpack(tensor.flatten(0, -2)) for tensor in tensors]
            tensors[:] = [tensor.flatten(0, 1) for tensor in unpacked] if name == "router_logits" else unpacked
        return padding.unpack(hidden)

    def _in_chunks(self, x: Tensor, runs: list[Run], keep: Tensor | None) -> Tensor:
        """A long prompt goes a piece at a time, so that its activations do not grow with it."""
        size = (self.route.runner.make_ops if self.route.runner else Ops).prefill_chunk
        chunks, outputs = list(in_chunks(runs, size)), []
        for i, chunk in enumerate(chunks):
            start, end = i * size, i * size + token_count(chunk)
            context = OwnContext(self.cache, chunk, [run for later in chunks[i + 1 :] for run in later])
            wanted = None if keep is None else keep[(keep >= start) & (keep < end)] - start
            outputs.append(self.decoder.run(x[start:end], context, self.route, wanted))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _check_masked(self) -> None:
        cached, mask = self._padding_mask()
        real = torch.ones(self.rows, cached + self.width, dtype=torch.bool, device="cpu") if mask is None else mask
        if not cached and self.positions is None:
            check_context(int(real.sum(1).max()), self.decoder.config)
        if self.cache is not None:
            make_room_for_gaps(self.cache, real, cached, self.windows)

    def _masked(self) -> Tensor:
        device, cache = self.x.device, self.cache
        cached = 0 if cache is None else cache.get_query_offset()
        columns = torch.arange(self.width, device=device) + cached
        if self.has_full_mask:
            kinds = {window: "sliding_attention" if window else "full_attention" for window in self.windows}
            masks = {w: self.mask[kind] if isinstance(self.mask, dict) else self.mask for w, kind in kinds.items()}
            positions = columns[None] if self.positions is None else self.positions.view(-1, self.width)
        else:
            if not is_tracing():
                self._check_masked()
            real = self.mask
            if real is None:
                real = torch.ones(
                    self.rows, cache.get_max_length() if isinstance(cached, Tensor) else cached + self.width
                )
            positions, masks = causal_masks(real.to(device).bool(), self.positions, columns, cache, self.windows)
        attention = "sdpa" if self.route.is_packed else self.route.attention
        hidden = self.decoder.run_modules(self.x, positions, MaskedStep(masks, cache, attention), self.records)
        if self.has_full_mask or self.mask is None:
            return hidden
        # As in `Padding`: each padding column repeats the last real token before it.
        is_real = self.mask.to(device).bool()[:, columns]
        last = torch.where(is_real, torch.arange(self.width, device=device), -1).cummax(1).values.to(hidden.device)
        return hidden.take_along_dim(last.clamp(min=0)[..., None], 1) * (last >= 0)[..., None]
