"""What a mixture of experts adds to the language model: the balancing loss, and drafts."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer
from transformers.modeling_outputs import MoeCausalLMOutputWithPast
from transformers.utils import ModelOutput

from ...configuration.configuration_common import CheckedConfig
from ..generation.drafters import Drafter
from ..generation.loop import Generated, Loop, Request
from ..generation.mixin import FlashGenerationMixin
from ..generation.passes import Passes
from ..generation.speculation import Speculation
from ..private import CACHE
from .drafting import HeadDrafter
from .router import balancing_loss


class MoeCausalLM(FlashGenerationMixin):
    def add_head(self, config: CheckedConfig, bias: bool = False) -> None:
        super().add_head(config, config.use_bias)
        self.router_aux_loss_coef = config.router_aux_loss_coef
        self.num_experts, self.num_experts_per_tok = config.moe_num_experts, config.moe_k

    def output(
        self, loss: Tensor | None, logits: Tensor, outputs: ModelOutput, is_real: Tensor | None
    ) -> ModelOutput:
        aux_loss = None
        if outputs.router_logits:
            aux_loss = balancing_loss(outputs.router_logits, self.num_experts_per_tok, is_real)
            if loss is not None:
                loss = loss + self.router_aux_loss_coef * aux_loss.to(loss.device)
        rest = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
        return MoeCausalLMOutputWithPast(loss=loss, aux_loss=aux_loss, logits=logits, **rest)

    def own_drafters(self, passes: Passes) -> list[Drafter]:
        return [] if self.model.mtp is None else [HeadDrafter(passes)]

    def generate_with_multi_token_head(
        self,
        input_ids: Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
        synced_gpus: bool,
        streamer: BaseStreamer | None,
        **kwargs: Any,
    ) -> Generated:
        if self.model.mtp is None:
            return super().generate_with_multi_token_head()
        # With dynamic RoPE, a draft's position would change the angles of the token before it.
        can_draft = kwargs.get("inputs_embeds") is None and not self.config.rope_follows_length
        can_draft = can_draft and not config.output_hidden_states
        found = (
            self.plan_own_loop(len(input_ids), config, synced_gpus, kwargs) if can_draft else None
        )
        if found is None or not found[0].is_tokenwise:
            self.model.engine.say_once(
                "generating without drafts: use_mtp does not combine with this call's options"
            )
            return self._sample(
                input_ids, processors, criteria, config, synced_gpus, streamer, **kwargs
            )

        plan, cache = found
        mask, positions = kwargs.get("attention_mask"), kwargs["position_ids"]
        new = positions.shape[1] - cache.get_seq_length()
        inputs = {"attention_mask": mask, "position_ids": positions[:, -new:], CACHE: cache}
        is_real = torch.ones_like(input_ids[:, -new:]) if mask is None else mask[:, -new:]
        with cache.in_use():
            hidden = self.model(
                input_ids[:, -new:].to(self.input_device), **inputs, output_router_logits=False
            )[0]
            request = Request(input_ids, processors, criteria, config, streamer, cache)
            passes = Passes(self, plan, cache, mask, positions)
            drafter = HeadDrafter(passes)
            drafter.start_from(hidden, input_ids, is_real.bool())
            speculation = Speculation(passes, [drafter], controller=None)
            return Loop(request, passes, speculation, self.logits_of(hidden[:, -1])).run()
