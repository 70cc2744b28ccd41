"""EXAONE 4.0: norms after attention and the MLP, a norm on every query and key head, and in the hybrid model
sliding layers with RoPE between global layers without it."""

from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ..configuration.configuration_exaone4 import FlashExaone4Config
from .decoder import Decoder
from .generation import FlashGenerationMixin
from .heads import CausalLM, QuestionAnswerer, SequenceClassifier, TokenClassifier
from .layers import MLP, Attention, RMSNorm
from .plain import fusable
from .step import Step
from .weights import Block


@fusable()
class FlashExaone4Layer(GradientCheckpointingLayer):
    def __init__(self, config: FlashExaone4Config, index: int) -> None:
        super().__init__()
        has_rope = config.sliding_window is None or config.window(index) is not None
        self.self_attn = Attention(config, index, rope="halves" if has_rope else None, qk_norm=True)
        self.mlp = MLP(config, config.intermediate_size)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_feedforward_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden_states: Tensor, step: Step) -> Tensor:
        x = hidden_states + self.post_attention_layernorm(self.self_attn(hidden_states, step)[0])
        return x + self.post_feedforward_layernorm(self.mlp(x))

    def fused(self) -> Block:
        norms = self.post_attention_layernorm, self.post_feedforward_layernorm
        return self.self_attn.block(self.mlp.fused(), norms, pre_norm=False)


class FlashExaone4Model(Decoder):
    config_class, layer_class = FlashExaone4Config, FlashExaone4Layer
    _no_split_modules = ["FlashExaone4Layer"]


class FlashExaone4ForCausalLM(CausalLM, FlashGenerationMixin):
    config_class, decoder_class = FlashExaone4Config, FlashExaone4Model


class FlashExaone4ForSequenceClassification(SequenceClassifier):
    config_class, decoder_class = FlashExaone4Config, FlashExaone4Model


class FlashExaone4ForTokenClassification(TokenClassifier):
    config_class, decoder_class = FlashExaone4Config, FlashExaone4Model


class FlashExaone4ForQuestionAnswering(QuestionAnswerer):
    config_class, decoder_class = FlashExaone4Config, FlashExaone4Model
