"""The base model of every family: from transformers' arguments to a pass through the layers."""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import can_return_tuple

from ..cache.paged import PagedBatch
from ..cache.storage import Window
from ..checkpoint.contents import Contents
from ..engine.engine import Backend, Engine, is_tracing
from ..engine.modules import is_unwatched
from ..engine.plan import Plan
from ..engine.step import AttentionKind, Records, Stack
from ..layers.attention import Rope
from ..layers.basic import RMSNorm
from ..private import CACHE, attention_name
from .batch import Batch, Mask, is_full_mask
from .inputs import can_overflow, check_overflow, check_positions, check_token_ids
from .pretrained import FlashPreTrainedModel


class Decoder(FlashPreTrainedModel):
    layer_class: Callable[..., nn.Module]
    output_class = BaseModelOutputWithPast
    rope_stays_float32 = False

    def __init__(self, config: PreTrainedConfig, contents: Contents | None = None) -> None:
        super().__init__(config)
        own = self.config
        self.engine = Engine()
        self.embed_tokens = nn.Embedding(own.vocab_size, own.hidden_size, own.pad_token_id)
        self.layers = nn.ModuleList(self.layer_class(own, i) for i in range(own.num_hidden_layers))
        self.norm = RMSNorm(own.hidden_size, own.rms_norm_eps)
        self.rotary_emb = Rope(own, self.rope_stays_float32)
        self.gradient_checkpointing = False
        self.finish(contents)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Mask = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        keep: slice | Tensor | None = None,
        head: Callable[[Tensor], Tensor] | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Stock's arguments, and two that spare work on tokens that nobody asked for.

        `last_hidden_state` is cut to the columns in `keep`, and passed through `head`.
        """
        x = self._embedded(input_ids, inputs_embeds)
        check_positions(position_ids, *x.shape[:2])
        cache = self._cache(past_key_values if cache is None else cache, use_cache)
        asked = {name: self._setting(f"output_{name}", kwargs) for name in self._can_record_outputs}
        records: Records = {name: {} for name, flag in asked.items() if flag is not False}
        is_paged = "read_index" in kwargs
        if not is_paged and self._setting("is_causal", kwargs, default=True) is False:
            raise ValueError("is_causal=False is not implemented; pass a 4D attention_mask")

        if "attentions" in records and not is_paged:
            plan = self.plan(x, "attention weights were asked for", AttentionKind.EAGER)
        elif is_full_mask(attention_mask) and not is_paged:
            plan = self.plan(x, "the mask is 4D")
        else:
            plan = self.plan(x)
        batch = Batch(
            self.config, plan, self.rotary_emb, self.windows(), x, position_ids, cache, records,
            slice(None) if keep is None else keep, head or _unchanged,
        )  # fmt: skip
        if is_paged:
            out = batch.run_paged(cast(PagedBatch, kwargs))
        else:
            out = batch.run(attention_mask, kwargs.get("cu_seq_lens_q"))
        if can_overflow(out):
            check_overflow(out.isfinite().all())
        extras = {
            name: self.recorded(name, tensors, asked[name]) for name, tensors in records.items()
        }
        return self.output_class(last_hidden_state=out, **{CACHE: cache}, **extras)

    def windows(self) -> list[Window]:
        """One for each layer that runs."""
        return [None] * min(len(self.layers), self.config.num_hidden_layers)

    def plan(
        self, like: Tensor, obstacle: str | None = None, kind: AttentionKind | None = None
    ) -> Plan:
        """How to run on activations like these. `obstacle` is a reason to call every module."""
        plan = self.engine.plan(Stack("model", self.layers, self.norm), self.config, like, obstacle)
        plan.kind = kind or plan.kind
        if not is_tracing():
            plan.is_tokenwise = plan.is_tokenwise and is_unwatched(self)
            is_foreign = plan.kind in (AttentionKind.OTHER_FLASH, AttentionKind.REGISTERED)
            attention = attention_name(self.config) if is_foreign else plan.kind.value
            self.engine.last = Backend(plan.make_ops.name, attention, plan.reason)
        return plan

    def recorded(
        self, name: str, tensors: dict[int, Tensor], choice: bool | int | list[int]
    ) -> tuple[Tensor | None, ...]:
        """A number or a list as the `choice` picks some layers' hidden states."""
        if isinstance(choice, bool) or name != "hidden_states":
            return tuple(tensors.values())
        wanted = [choice] if isinstance(choice, int) else choice
        return tuple(
            x if i in wanted or i - len(tensors) in wanted else None for i, x in tensors.items()
        )

    def _embedded(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if input_ids is not None and inputs_embeds is None:
            if not is_tracing():
                check_token_ids(input_ids, self.vocabulary)
            return self.embed_tokens(input_ids)
        if input_ids is not None or inputs_embeds is None:
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        if inputs_embeds.ndim != 3 or 0 in inputs_embeds.shape:
            shape = tuple(inputs_embeds.shape)
            raise ValueError(
                f"inputs_embeds must be [batch, tokens, width] and not empty, not {shape}"
            )
        return inputs_embeds

    @property
    def vocabulary(self) -> int:
        return getattr(self.embed_tokens, "num_embeddings", self.config.vocab_size)

    def _cache(self, cache: Cache | None, use_cache: bool | None) -> Cache | None:
        if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
            return None  # recomputing a layer would store its keys twice
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        return DynamicCache(config=self.config) if cache is None and use_cache else cache

    def _setting(
        self, name: str, arguments: dict[str, Any], default: bool = False
    ) -> bool | int | list[int]:
        """The call's own value, or else the config's."""
        values = arguments.get(name), getattr(self.config, name, None)
        return next((value for value in values if value is not None), default)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.engine.surveys.clear()  # their views would keep the old weights in memory
        self.engine.experience = None
        return super()._apply(fn, recurse)


def _unchanged(hidden: Tensor) -> Tensor:
    return hidden
