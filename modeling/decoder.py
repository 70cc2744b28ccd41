"""The base model of every family: from transformers' arguments to a pass through the layers, and back."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast
from transformers.utils import can_return_tuple

from .backend import Engine, Route, is_tracing
from .checkpoint_checks import Contents
from .compat import CACHE
from .context import Context
from .decoder_batch import Batch, Records
from .fused import Stack
from .inputs import can_overflow, check_overflow, check_positions, check_token_ids
from .layers import KeepsDtype, RMSNorm, Rope
from .layers_mtp import MultiTokenHead
from .plain import NotFusable
from .pretrained import FlashPreTrainedModel
from .step import PackedStep, Step
from .tensor_layout import MTP_NAMES


class Decoder(FlashPreTrainedModel):
    layer_class: Callable[[Any, int], nn.Module]

    def __init__(self, config: Any, contents: Contents | None = None) -> None:
        super().__init__(config)
        config, self.engine = self.config, Engine()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers: Any = nn.ModuleList(self.layer_class(config, i) for i in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_emb = Rope(config)
        has_mtp = contents.has_mtp if contents else getattr(config, "num_nextn_predict_layers", None)
        self.mtp = MultiTokenHead(config) if has_mtp else None
        self.gradient_checkpointing = False
        self.finish(contents)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Any = None,
        keep: slice | Tensor | None = None,
        head: Callable[[Tensor], Tensor] | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast | MoeModelOutputWithPast:
        """Stock's arguments. `last_hidden_state` is cut to the columns in `keep` and passed through `head`, if given,
        before the padding goes back in; the work that this makes needless is skipped."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        if input_ids is not None and not is_tracing():
            check_token_ids(input_ids, getattr(self.embed_tokens, "num_embeddings", self.config.vocab_size))
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if x.ndim != 3 or not x.numel():
            raise ValueError(f"inputs_embeds must be [batch, tokens, width] and not empty, not {tuple(x.shape)}")
        check_positions(position_ids, *x.shape[:2])

        cache = past_key_values if cache is None else cache
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
            cache = None  # recomputing a layer would store its keys twice
        elif cache is None and use_cache:
            cache = DynamicCache(config=self.config)
        is_moe = hasattr(self.config, "moe_k")
        asked = {
            name: self._flag(f"output_{name}", kwargs) for name in ("hidden_states", "attentions", "router_logits")
        }
        records: Records = {
            n: [] for n, flag in asked.items() if flag is not False and (is_moe or n != "router_logits")
        }

        batch = Batch(self, x, attention_mask, position_ids, cache, records, kwargs)
        out = batch.run(slice(None) if keep is None else keep, head or (lambda hidden: hidden))
        if can_overflow(out):
            check_overflow(out.isfinite().all())
        extras: dict[str, Any] = {name: tuple(tensors) for name, tensors in records.items()}
        if not isinstance(asked["hidden_states"], bool):  # the indices of the states to return
            wanted = {
                i % len(states := extras["hidden_states"])
                for i in torch.tensor(asked["hidden_states"]).view(-1).tolist()
            }
            extras["hidden_states"] = tuple(state if i in wanted else None for i, state in enumerate(states))
        output_class = MoeModelOutputWithPast if is_moe else BaseModelOutputWithPast
        return output_class(last_hidden_state=out, **{CACHE: cache}, **extras)

    def _flag(self, name: str, arguments: dict[str, Any]) -> Any:
        value = arguments.get(name)
        return getattr(self.config, name, False) or False if value is None else value

    def run(
        self, x: Tensor, context: Context, route: Route, keep: Tensor | None = None, records: Records | None = None
    ) -> Tensor:
        """The final hidden states of packed tokens [tokens, width], or of those in `keep`."""
        records = records or {}
        if route.runner is not None:
            depth, keep = self.config.num_hidden_layers, None if keep is None else keep.to(x.device)
            return route.runner(x, context, route.attention, depth, keep, records.get("hidden_states"))
        step = PackedStep(context, route.attention)
        hidden = self.run_modules(x[None], context.positions_on(x.device)[None], step, records)[0]
        return hidden if keep is None else hidden[keep.to(hidden.device)]

    def run_modules(self, x: Tensor, positions: Tensor, step: Step, records: Records) -> Tensor:
        step.rotation = self.rotary_emb(positions)
        step.attentions, step.router_logits = records.get("attentions"), records.get("router_logits")
        for layer in self.layers[: self.config.num_hidden_layers]:
            if "hidden_states" in records:
                records["hidden_states"].append(x)
            x = layer(x, step)
        step.attentions = step.router_logits = None  # a checkpointed layer runs again, and must not record again
        return self.norm(x)

    # What the engine asks of a model

    def stack_modules(self) -> list[nn.Module]:
        return [self.layers, self.norm, self.rotary_emb, *filter(None, [self.mtp])]

    def attention_devices(self) -> Iterator[torch.device]:
        weights = (next(layer.parameters(), None) for layer in self.layers)
        return (weight.device for weight in weights if weight is not None and not weight.is_meta)

    def fused(self, like: Tensor) -> Stack:
        for module in (module for root in self.stack_modules() for module in root.modules()):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if tensor.device != like.device:
                    raise NotFusable("the model is split over devices")
                if not tensor.is_contiguous() or (tensor.dtype != like.dtype and not isinstance(module, KeepsDtype)):
                    raise NotFusable("the weights are not all contiguous and of one dtype")
        try:
            blocks = [layer.fused() for layer in self.layers]
            return Stack(blocks, self.norm.fused(), self.rotary_emb.inv_freq, self.rotary_emb.attention_scaling)
        except AttributeError as error:
            raise NotFusable(f"a module was replaced ({error})") from None

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Take the multi-token head under its published names too."""
        for published, held in MTP_NAMES.items():
            if self.mtp is not None and prefix + published in state:
                state[f"{prefix}mtp.{held}"] = state.pop(prefix + published)
        super()._load_from_state_dict(state, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.engine.current = None  # its views would keep the old weights in memory
        return super()._apply(fn, recurse)
