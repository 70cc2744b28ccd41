"""The dense ERNIE 4.5: norms before attention and the MLP, and RoPE on adjacent pairs of channels."""

from typing import Any

from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ..configuration.configuration_ernie4_5 import FlashErnie4_5Config
from .decoder import Decoder
from .generation import FlashGenerationMixin
from .heads import CausalLM, SequenceClassifier, TokenClassifier
from .layers import MLP, Attention, RMSNorm
from .layers_moe import SparseMLP
from .plain import fusable
from .step import Step
from .weights import Block


@fusable()
class FlashErnie4_5Layer(GradientCheckpointingLayer):
    """The MoE model's layer too: only its MLP differs."""

    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        self.self_attn = Attention(config, index, rope="adjacent")
        self.mlp = SparseMLP(config) if config.is_sparse(index) else MLP(config, config.intermediate_size)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden_states: Tensor, step: Step) -> Tensor:
        x = hidden_states + self.self_attn(self.input_layernorm(hidden_states), step)[0]
        records = [step.router_logits] if step.router_logits is not None and hasattr(self.mlp, "gate") else []
        return x + self.mlp(self.post_attention_layernorm(x), *records)

    def fused(self) -> Block:
        norms = self.input_layernorm, self.post_attention_layernorm
        return self.self_attn.block(self.mlp.fused(), norms, pre_norm=True)


class FlashErnie4_5Model(Decoder):
    config_class, layer_class = FlashErnie4_5Config, FlashErnie4_5Layer
    _no_split_modules = ["FlashErnie4_5Layer"]


class FlashErnie4_5ForCausalLM(CausalLM, FlashGenerationMixin):
    config_class, decoder_class = FlashErnie4_5Config, FlashErnie4_5Model


class FlashErnie4_5ForSequenceClassification(SequenceClassifier):
    config_class, decoder_class = FlashErnie4_5Config, FlashErnie4_5Model


class FlashErnie4_5ForTokenClassification(TokenClassifier):
    config_class, decoder_class = FlashErnie4_5Config, FlashErnie4_5Model
