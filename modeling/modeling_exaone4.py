"""EXAONE 4.0: norms after attention and the MLP, and a norm on every query and key head.

The hybrid model has sliding layers with RoPE between global layers without it.
"""

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..configuration.configuration_exaone4 import FlashExaone4Config
from .cache.storage import Window
from .engine.modules import known
from .engine.step import Hidden, Step
from .generation.mixin import FlashGenerationMixin
from .hf.decoder import Decoder
from .hf.pretrained import FlashPreTrainedModel
from .hf.tasks import CausalLM, QuestionAnswerer, SequenceClassifier, TokenClassifier
from .layers.attention import Attention
from .layers.basic import MLP, RMSNorm
from .ops.weights import Pairing


@known("sliding_window", "is_sliding")
class FlashExaone4Attention(Attention):
    def __init__(self, config: FlashExaone4Config, index: int) -> None:
        super().__init__(config, index)
        self.q_norm = RMSNorm(self.head_dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(self.head_dim, config.rms_norm_eps)
        self.attention_dropout = config.attention_dropout
        self.sliding_window = config.sliding_window
        self.is_sliding = config.window(index) is not None

    @property
    def qk_norms(self) -> tuple[nn.Module, nn.Module]:
        return self.q_norm, self.k_norm

    @property
    def rope(self) -> Pairing | None:
        return Pairing.HALVES if self.sliding_window is None or self.is_sliding else None


@known()
class FlashExaone4Layer(GradientCheckpointingLayer):
    def __init__(self, config: FlashExaone4Config, index: int) -> None:
        super().__init__()
        self.self_attn = FlashExaone4Attention(config, index)
        self.mlp = MLP(config.hidden_size, config.intermediate_size)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_feedforward_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden_states: Hidden, step: Step) -> Hidden:
        x = self.self_attn(step.read(hidden_states), step=step)[0]
        hidden_states = step.add_normed(hidden_states, self.post_attention_layernorm, x)

        x = step.call(self.mlp, step.read(hidden_states))
        return step.add_normed(hidden_states, self.post_feedforward_layernorm, x)


class FlashExaone4PreTrainedModel(FlashPreTrainedModel):
    config_class = FlashExaone4Config
    _no_split_modules = ["FlashExaone4Layer"]
    _can_record_outputs = {"hidden_states": FlashExaone4Layer, "attentions": FlashExaone4Attention}


class FlashExaone4Model(FlashExaone4PreTrainedModel, Decoder):
    layer_class = FlashExaone4Layer

    def windows(self) -> list[Window]:
        """The config decides, unless layers were removed or added behind its back."""
        depth = len(super().windows())
        if len(self.config.layer_types) == len(self.layers):
            return [self.config.window(index) for index in range(depth)]
        modules = (module for layer in self.layers[:depth] for module in layer.modules())
        attentions = (module for module in modules if isinstance(module, FlashExaone4Attention))
        return [module.sliding_window if module.is_sliding else None for module in attentions]


class FlashExaone4ForCausalLM(FlashExaone4PreTrainedModel, FlashGenerationMixin, CausalLM):
    decoder_class = FlashExaone4Model


class FlashExaone4ForSequenceClassification(FlashExaone4PreTrainedModel, SequenceClassifier):
    decoder_class = FlashExaone4Model


class FlashExaone4ForTokenClassification(FlashExaone4PreTrainedModel, TokenClassifier):
    decoder_class = FlashExaone4Model


class FlashExaone4ForQuestionAnswering(FlashExaone4PreTrainedModel, QuestionAnswerer):
    decoder_class = FlashExaone4Model
