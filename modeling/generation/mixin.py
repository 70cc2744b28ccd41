"""Where `generate()` meets our loop. Anything unusual stays on stock's."""

import copy
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    Cache,
    DynamicCache,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteriaList,
)
from transformers.generation import BaseStreamer
from transformers.utils import ModelOutput

from ..cache.conversion import store_from
from ..cache.kv_cache import GENERATING, KVCache, given_to_generate
from ..cache.mirror import Mirror, is_plain_static
from ..cache.stock_caches import slides_wrongly, stop_sliding
from ..engine.lora import has_lora
from ..engine.modules import is_patched, is_tokenwise, is_unwatched
from ..engine.plan import Plan
from ..hf.inputs import check_context, check_token_ids, real_columns
from ..hf.tasks import CausalLM
from ..private import ASSISTED, CACHE, OWN_LOOP, RIGHT_PADDING, STEP_METHODS, is_compiled, is_placed
from .continuous import ContinuousGeneration
from .drafters import Drafter
from .loop import Generated, Loop, Request
from .passes import Passes
from .repeats import Repeats
from .speculation import automatic_speculation

if TYPE_CHECKING:
    from transformers.generation.candidate_generator import CandidateGenerator

USUAL_ARGUMENTS = {
    "attention_mask",
    "position_ids",
    "inputs_embeds",
    "use_cache",
    "logits_to_keep",
    "output_hidden_states",
    "tokenizer",  # for stop strings; the model takes no notice of it
    CACHE,
}
# `generate()` passes these on to the model, whatever they are.
ModelArguments = dict[str, Any]


class FlashGenerationMixin(ContinuousGeneration):
    @wraps(GenerationMixin.generate)
    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Generated:
        OWN_LOOP.works()
        cache = kwargs.get("past_key_values") if kwargs.get("cache") is None else kwargs["cache"]
        if kwargs.get("cache_implementation") != "paged":  # which takes other shapes
            ids = kwargs.get("input_ids") if inputs is None else inputs
            self._check_prompt(
                ids, kwargs.get("inputs_embeds"), kwargs.get("attention_mask"), cache
            )
        with given_to_generate(cache), self.model.engine.one_call():
            return super().generate(inputs, *args, **kwargs)

    def _check_prompt(
        self, ids: Tensor | None, embeds: Tensor | None, mask: Tensor | None, cache: Cache | None
    ) -> None:
        if ids is not None and embeds is None:
            check_token_ids(ids, self.model.vocabulary)
        if (prompt := ids if embeds is None else embeds) is None:
            return
        rows, width = prompt.shape[:2]
        if mask is None or mask.ndim != 2:
            return check_context(width, self.config)
        cached = int(cache.get_seq_length()) if cache is not None and mask.shape[1] != width else 0
        lengths = real_columns(mask, rows, cached, width).sum(1).tolist()
        if not min(lengths):
            row = lengths.index(0)
            raise ValueError(
                f"the prompt in row {row} is empty: attention_mask marks it all as padding"
            )
        check_context(max(lengths), self.config)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> ModelArguments:
        mask = kwargs.get("attention_mask")
        if RIGHT_PADDING.fault and mask is not None and (mask[:, :-1] > mask[:, -1:]).any():
            RIGHT_PADDING.require()
        if kwargs.get("is_first_iteration") and getattr(kwargs.get(CACHE), "is_reused", False):
            # Assisted generation would send the whole prompt, whatever is cached.
            kwargs["next_sequence_length"] = input_ids.shape[1] - kwargs[CACHE].get_seq_length()
        # What a config fresh from training still asks for is of no use here.
        unwanted = self._can_record_outputs.keys() - {"hidden_states", "attentions"}
        inputs = super().prepare_inputs_for_generation(
            input_ids, inputs_embeds=inputs_embeds, **kwargs
        )
        return {f"output_{name}": False for name in unwanted} | inputs

    def create_masks_for_generate(
        self, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Tensor | None:
        """For a static cache: the padding mask, at a length that does not make `torch.compile`
        start over."""
        if attention_mask is None:
            return None
        return F.pad(
            attention_mask, (0, max(kwargs[CACHE].get_max_length() - attention_mask.shape[1], 0))
        )

    # The prompt

    @RIGHT_PADDING.overrides
    def _prepare_position_ids_for_generation(
        self, inputs_tensor: Tensor, model_kwargs: ModelArguments
    ) -> Tensor:
        """Padding repeats the position before it, so a row goes on from its last real token."""
        if (mask := model_kwargs.get("attention_mask")) is not None:
            return (mask.bool().cumsum(-1) - 1).clamp(min=0)
        return super()._prepare_position_ids_for_generation(inputs_tensor, model_kwargs)

    @RIGHT_PADDING.overrides
    def _prefill(
        self,
        input_ids: Tensor,
        generation_config: GenerationConfig,
        model_kwargs: ModelArguments,
        is_first_iteration: bool = True,
    ) -> ModelOutput:
        mask = model_kwargs.get("attention_mask")
        if generation_config.prefill_chunk_size and mask is not None and not mask[:, -1].all():
            # Only the last chunk's logits are used, and a row may end before it.
            generation_config = copy.copy(generation_config)
            generation_config.prefill_chunk_size = None  # we chunk in any case
        by_row = {
            name: x
            for name in ("attention_mask", "position_ids")
            if (x := model_kwargs.get(name)) is not None and len(x) == len(input_ids)
        }
        may_share = len(input_ids) > 1 and self._may_share_prompts(generation_config, model_kwargs)
        repeats = Repeats.among(input_ids, *by_row.values()) if may_share else None
        if repeats is None:
            return super()._prefill(input_ids, generation_config, model_kwargs, is_first_iteration)
        arguments = model_kwargs | {name: repeats.once(x) for name, x in by_row.items()}
        prompts = repeats.once(input_ids)
        outputs = super()._prefill(prompts, generation_config, arguments, is_first_iteration)
        model_kwargs[CACHE].batch_select_indices(repeats.sources)
        outputs.logits = repeats.for_all(outputs.logits)
        return outputs

    def _may_share_prompts(self, config: GenerationConfig, arguments: ModelArguments) -> bool:
        """Nobody sees the rows of the first pass, nor the cache until it has them all."""
        cache, mask = arguments.get(CACHE), arguments.get("attention_mask")
        is_plain = type(cache) in (DynamicCache, KVCache) and not getattr(cache, "offloading", None)
        is_ours = is_plain and id(cache) not in GENERATING
        is_simple = arguments.get("inputs_embeds") is None and (mask is None or mask.ndim == 2)
        if not (is_ours and is_simple) or config.output_hidden_states:
            return False
        found = self._unobserved_plan(config, arguments)
        return found is not None and found[0].reason is None

    # Our loop

    def plan_own_loop(
        self, rows: int, config: GenerationConfig, synced_gpus: bool, arguments: ModelArguments
    ) -> tuple[Plan, KVCache] | None:
        """None unless our loop would skip nothing that the caller can observe."""
        found = None if synced_gpus else self._unobserved_plan(config, arguments)
        if found is None or not found[0].kind.is_packed:
            return None
        cache = self._own_cache(rows, config, arguments, *found)
        return None if cache is None else (found[0], cache)

    def _unobserved_plan(
        self, config: GenerationConfig, arguments: ModelArguments
    ) -> tuple[Plan, Tensor] | None:
        """And a tensor like its activations. None if anything outside the layers is unusual."""
        given = {
            name for name, value in arguments.items() if value is not None and value is not False
        }
        is_usual = {"use_cache", "position_ids", CACHE} <= given <= USUAL_ARGUMENTS
        if not is_usual or config.output_attentions:
            return None
        if not (OWN_LOOP.works() and self._steps_as_written() and self.can_pack_logits()):
            return None
        decoder = self.model
        if not (is_tokenwise(decoder.embed_tokens) and is_tokenwise(decoder.rotary_emb)):
            return None
        like = decoder.embed_tokens(torch.zeros(1, dtype=torch.long, device=self.input_device))
        return decoder.plan(like), like

    def _own_cache(
        self,
        rows: int,
        config: GenerationConfig,
        arguments: ModelArguments,
        plan: Plan,
        like: Tensor,
    ) -> KVCache | None:
        cache, windows = arguments[CACHE], self.model.windows()
        cached, is_real = int(cache.get_seq_length()), arguments.get("attention_mask")
        if is_real is None:
            is_real = torch.ones(rows, cached + 1, device="cpu")
        if is_real.ndim != 2 or (is_real.shape[1] <= cached and not isinstance(cache, KVCache)):
            return None
        is_real = is_real.cpu().bool()
        content = windows, is_real[:, :cached], like.dtype, plan.spares()
        if not is_plain_static(cache) or config.compile_config is not None:
            return KVCache.adopted(cache, *content)
        if not (config.return_dict_in_generate or id(cache) in GENERATING):  # nobody will see it
            return KVCache.adopted(DynamicCache(), *content)
        is_sound = len(cache.layers) == len(windows) and not getattr(cache, "is_torn", False)
        if not is_sound or slides_wrongly(cache, is_real, windows):
            return None
        store = store_from(cache, *content)
        return None if store is None else Mirror(cache, store)

    def _steps_as_written(self) -> bool:
        """Nothing has replaced, wrapped or hooked what stock's loop calls."""
        for name in STEP_METHODS:
            if is_patched(self, name) or getattr(type(self), name) is not getattr(
                FlashGenerationMixin, name
            ):
                return False
        return (
            type(self).forward is CausalLM.forward and is_unwatched(self) and not is_compiled(self)
        )

    @property
    def input_device(self) -> torch.device:
        device = next(self.model.embed_tokens.parameters()).device
        return torch.device("cpu") if device.type == "meta" else device

    @OWN_LOOP.overrides
    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        **model_kwargs: Any,
    ) -> Generated:
        rules = logits_processor, stopping_criteria, generation_config
        found = self.plan_own_loop(len(input_ids), generation_config, synced_gpus, model_kwargs)
        if found is None:
            return super()._sample(input_ids, *rules, synced_gpus, streamer, **model_kwargs)
        plan, cache = found
        mask, positions = model_kwargs.get("attention_mask"), model_kwargs["position_ids"]
        with cache.in_use():
            is_first = not generation_config.is_assistant
            arguments = model_kwargs | {CACHE: cache}
            outputs = self._prefill(input_ids, generation_config, arguments, is_first)
            request = Request(input_ids, *rules, streamer, cache)
            passes = Passes(self, plan, cache, mask, positions)
            self._watch_for_edits(passes, request)
            speculation = automatic_speculation(
                passes, request.chooser, lambda: self.own_drafters(passes)
            )
            states = outputs.hidden_states if generation_config.output_hidden_states else None
            return Loop(request, passes, speculation, outputs.logits[:, -1], states).run()

    def _watch_for_edits(self, passes: Passes, request: Request) -> None:
        """A caller's processor may do anything. Any code of theirs may switch adapters."""
        has_processor = any(_package_of(rule) != "transformers" for rule in request.processors)
        packages = set(map(_package_of, filter(None, [*request.criteria, request.streamer])))
        passes.has_callbacks = has_processor or bool(packages - {"transformers", "exaone_ernie"})
        passes.is_wary = has_processor or (passes.has_callbacks and has_lora(self))

    # Drafts

    def own_drafters(self, passes: Passes) -> list[Drafter]:
        """Those that only this family has."""
        return []

    @ASSISTED.overrides
    def _assisted_decoding(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        inputs_tensor: Tensor | None = None,
        assistant_model: PreTrainedModel | None = None,
        assistant_tokenizer: PreTrainedTokenizerBase | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        **model_kwargs: Any,
    ) -> Generated:
        config, cache = generation_config, model_kwargs.get(CACHE)
        rules = logits_processor, stopping_criteria, config, synced_gpus, streamer
        if (
            config.use_mtp
            and config.assistant_early_exit is None
            and config.prompt_lookup_num_tokens is None
        ):
            return self.generate_with_multi_token_head(input_ids, *rules, **model_kwargs)
        if cache is not None:
            prompt = input_ids if inputs_tensor is None else inputs_tensor
            if model_kwargs["position_ids"].shape[-1] != prompt.shape[1]:
                raise ValueError(
                    "with a filled cache, assisted generation needs the "
                    "whole conversation in input_ids"
                )
            self._prepare_for_drafts(cache, prompt, config, model_kwargs)
        try:
            assistants = inputs_tensor, assistant_model, assistant_tokenizer, tokenizer
            return super()._assisted_decoding(input_ids, *rules, *assistants, **model_kwargs)
        finally:
            if isinstance(cache, KVCache):
                cache.store.keeps_past = cache.is_reused = False

    def _prepare_for_drafts(
        self, cache: Cache, prompt: Tensor, config: GenerationConfig, arguments: ModelArguments
    ) -> None:
        like = torch.empty(0, dtype=self.dtype, device=self.input_device)
        if not is_plain_static(cache):
            self._own_cache(len(prompt), config, arguments, self.model.plan(like), like)
        # Stock cuts these outputs apart as if the first pass had the whole prompt.
        needs_prompt = config.output_attentions or config.output_hidden_states or prompt.ndim == 3
        kept = 0
        if not isinstance(cache, KVCache):
            stop_sliding(cache)  # rejected drafts must be undone, also past the window
        elif not needs_prompt:
            kept, cache.is_reused = prompt.shape[1] - 1, True
        if (surplus := int(cache.get_seq_length()) - kept) > 0:
            cache.crop(-surplus)

    def generate_with_multi_token_head(self, *args: Any, **kwargs: Any) -> Generated:
        raise ValueError("use_mtp=True needs the model.mtp_* tensors, and this checkpoint has none")

    @ASSISTED.overrides
    def _get_candidate_generator(
        self, generation_config: GenerationConfig, **kwargs: Any
    ) -> "CandidateGenerator":
        generator = super()._get_candidate_generator(generation_config=generation_config, **kwargs)
        if hasattr(generator, "assistant_early_exit"):
            # It cuts the depth in the config while it drafts, which nobody else must see.
            generator.assistant_model = self._with_own_config()
        draft, room = generator.get_candidates, generation_config.max_length - 1

        def draft_what_fits(input_ids: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
            """Prompt lookup drafts past the end of the answer, and so of a static cache."""
            ids, logits = draft(input_ids, **kwargs)
            return (ids[:, :room], None) if logits is None else (ids, logits)

        generator.get_candidates = draft_what_fits
        return generator

    def _with_own_config(self) -> Self:
        """The same weights and engine under a config of their own."""
        decoder, twin = _alias(self.model), _alias(self)
        twin.model = decoder
        twin.config = decoder.config = copy.copy(self.config)
        return twin


def _alias(module: PreTrainedModel) -> PreTrainedModel:
    """A module with the same children and weights, in tables of its own."""
    alias = copy.copy(module)
    vars(alias).update(
        {name: table.copy() for name, table in vars(module).items() if isinstance(table, dict)}
    )
    if is_placed(alias):
        vars(alias).pop("forward", None)  # accelerate's wrapper would call the original
    return alias


def _package_of(rule: object) -> str:
    origin = rule.func if isinstance(rule, partial) else type(rule)
    return str(getattr(origin, "__module__", "")).partition(".")[0]
