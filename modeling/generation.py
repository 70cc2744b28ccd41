"""Where `generate()` meets our loops. Anything unusual stays on stock's."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationMixin

from .backend import Route
from .cache import KVCache
from .compat import CACHE
from .context import stop_sliding
from .generation_loop import Loop
from .generation_mtp import DraftingLoop
from .heads import CausalLM
from .inputs import check_context, check_token_ids, host_mask
from .plain import is_patched, is_tokenwise, is_unobserved

USUAL_ARGUMENTS = {"attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", CACHE}
STEP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
# These tell rows apart by their place in the batch, so they cannot be applied to one row alone.
BATCH_BOUND = ("Prefix", "Encoder", "Guidance", "SynthID")


class FlashGenerationMixin(GenerationMixin):
    def _prepare_model_inputs(self: Any, inputs: Any = None, bos_token_id: Any = None, model_kwargs: Any = None) -> Any:
        tensor, name, arguments = super()._prepare_model_inputs(inputs, bos_token_id, model_kwargs)
        if name == "input_ids":
            check_token_ids(tensor, getattr(self.get_input_embeddings(), "num_embeddings", self.config.vocab_size))
        mask, cache = arguments.get("attention_mask"), arguments.get(CACHE)
        if mask is None or mask.ndim != 2:
            check_context(tensor.shape[1], self.config)
            return tensor, name, arguments
        cached = int(cache.get_seq_length()) if cache is not None and mask.shape[1] != tensor.shape[1] else 0
        host_mask(mask, len(tensor), cached, tensor.shape[1], may_be_longer=False)
        lengths = mask.bool().sum(1).tolist()
        if not min(lengths):
            raise ValueError(f"the prompt in row {lengths.index(0)} is empty: attention_mask marks it all as padding")
        check_context(max(lengths), self.config)
        return tensor, name, arguments

    def _prepare_position_ids_for_generation(self, inputs_tensor: Tensor, model_kwargs: dict[str, Any]) -> Tensor:
        """Padding repeats the position before it, so that a right-padded row goes on from its last real token."""
        if (mask := model_kwargs.get("attention_mask")) is not None:
            return (mask.bool().cumsum(-1) - 1).clamp(min=0)
        return super()._prepare_position_ids_for_generation(inputs_tensor, model_kwargs)

    def prepare_inputs_for_generation(self: Any, input_ids: Tensor, inputs_embeds: Any = None, **kwargs: Any) -> Any:
        inputs = super().prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)
        return {"output_router_logits": False, **inputs}  # a config fresh from training often has it on

    def create_masks_for_generate(self, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor | None:
        """For a static cache: the padding mask as it is, at a length that does not make `torch.compile` start over."""
        if attention_mask is None:
            return None
        return F.pad(attention_mask, (0, max(kwargs[CACHE].get_max_length() - attention_mask.shape[1], 0)))

    def _route_for_own_loop(self: Any, config: Any, synced_gpus: bool, arguments: dict[str, Any]) -> Route | None:
        """None unless our loop would skip nothing that the caller can observe."""
        given = {name for name, value in arguments.items() if value is not None and value is not False}
        usual = given <= USUAL_ARGUMENTS and arguments.get("use_cache") and KVCache.can_adopt(arguments.get(CACHE))
        if not usual or synced_gpus or config.output_attentions or config.output_hidden_states:
            return None
        own = type(self).forward is CausalLM.forward and getattr(self, "_compiled_call_impl", None) is None
        own = own and all(
            getattr(type(self), name) is getattr(FlashGenerationMixin, name) and not is_patched(self, name)
            for name in STEP_METHODS
        )
        if not (own and is_unobserved(self) and self.can_pack_logits() and is_tokenwise(self.model.embed_tokens)):
            return None
        like = self.model.embed_tokens(torch.zeros(1, dtype=torch.int64, device=_input_device(self)))
        route = self.model.engine.choose(self.model, like)
        return route if route.is_packed and route.tokenwise else None

    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        common = logits_processor, stopping_criteria, generation_config
        is_stock = all(map(_is_from_transformers, logits_processor))
        route = self._route_for_own_loop(generation_config, synced_gpus, model_kwargs) if is_stock else None
        if route is None:
            return super()._sample(input_ids, *common, synced_gpus, streamer, **model_kwargs)
        outputs = self._prefill(input_ids, generation_config, model_kwargs, not generation_config.is_assistant)
        return Loop(self, route, *common, streamer).run(input_ids, outputs.logits[:, -1], outputs[CACHE])

    def _assisted_decoding(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        inputs_tensor: Tensor | None = None,
        assistant_model: Any = None,
        assistant_tokenizer: Any = None,
        tokenizer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        config, cache = generation_config, model_kwargs.get(CACHE)
        common = logits_processor, stopping_criteria, config, synced_gpus, streamer
        if config.use_mtp and config.assistant_early_exit is None and config.prompt_lookup_num_tokens is None:
            return self._draft_with_own_head(input_ids, *common, **model_kwargs)
        if cache is not None:
            if (
                model_kwargs["position_ids"].shape[-1]
                != (input_ids if inputs_tensor is None else inputs_tensor).shape[1]
            ):
                raise ValueError("with a filled cache, assisted generation needs the whole conversation in input_ids")
            if KVCache.can_adopt(cache):
                KVCache.adopt(cache, self.config.windows)
            else:
                stop_sliding(cache)  # rejected drafts must be undone, also past the window
            if cached := int(cache.get_seq_length()):
                cache.crop(-cached)  # stock's first pass sends the whole prompt, whatever is cached already
        try:
            assistants = inputs_tensor, assistant_model, assistant_tokenizer, tokenizer
            return super()._assisted_decoding(input_ids, *common, *assistants, **model_kwargs)
        finally:
            if isinstance(cache, KVCache):
                cache.recording = False

    def _draft_with_own_head(
        self: Any,
        input_ids: Tensor,
        processors: Any,
        criteria: Any,
        config: Any,
        synced: bool,
        streamer: Any,
        **kwargs: Any,
    ) -> Any:
        if self.model.mtp is None:
            raise ValueError("use_mtp=True needs the model.mtp_* tensors, and this checkpoint has none")
        by_row = len(input_ids) == 1 or all(
            _is_from_transformers(rule) and not any(word in type(rule).__name__ for word in BATCH_BOUND)
            for rule in (*processors, *criteria)
        )
        route = self._route_for_own_loop(config, synced, kwargs) if by_row else None
        if route is None or kwargs.get("inputs_embeds") is not None:
            self.model.engine.say_once("generating without drafts: use_mtp does not combine with this call's options")
            return self._sample(input_ids, processors, criteria, config, synced, streamer, **kwargs)
        cache, mask, positions = kwargs[CACHE], kwargs.get("attention_mask"), kwargs["position_ids"]
        new = positions.shape[1] - cache.get_seq_length()
        inputs = {"attention_mask": mask, "position_ids": positions[:, -new:], CACHE: cache}
        hidden = self.model(input_ids[:, -new:].to(_input_device(self)), **inputs, output_router_logits=False)[0]
        real = torch.ones_like(input_ids[:, -new:]) if mask is None else mask[:, -new:]
        loop = DraftingLoop(self, route, processors, criteria, config, streamer)
        return loop.run_drafting(input_ids, hidden, real.bool(), cache)

    def _get_candidate_generator(self: Any, *args: Any, **kwargs: Any) -> Any:
        generator = super()._get_candidate_generator(*args, **kwargs)
        if hasattr(generator, "assistant_early_exit"):
            # It cuts the depth in the config while it drafts, which other threads and failed calls must not see.
            generator.assistant_model = _with_own_config(self)
        return generator

    def init_continuous_batching(
        self: Any, generation_config: Any = None, continuous_batching_config: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Our pass reads each batch's sizes on the host, so it cannot be captured or padded from outside."""
        config = copy.copy(continuous_batching_config or ContinuousBatchingConfig())
        config.use_cuda_graph = config.use_async_batching = False
        config.max_blocks_per_request = config.default_compile_level = 0
        config.varlen_compile_config = config.decode_compile_config = None
        return super().init_continuous_batching(generation_config, config, *args, **kwargs)


def _is_from_transformers(rule: object) -> bool:
    return type(rule).__module__.startswith("transformers.")


def _input_device(model: Any) -> torch.device:
    device = model.model.embed_tokens.weight.device
    return torch.device("cpu") if device.type == "meta" else device


def _with_own_config(model: Any) -> Any:
    """The same weights and engine under a config of its own."""
    twin, decoder = copy.copy(model), copy.copy(model.model)
    twin._modules = {**model._modules, "model": decoder}
    twin.config = decoder.config = copy.copy(model.config)
    for module in (twin, decoder):
        if "_hf_hook" in vars(module):
            del module.forward  # accelerate's wrapper would call the original
    return twin
