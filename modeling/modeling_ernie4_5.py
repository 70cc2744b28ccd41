"""The dense ERNIE 4.5: norms before attention and the MLP, and RoPE on adjacent channels."""

from transformers.modeling_layers import GradientCheckpointingLayer

from ..configuration.configuration_ernie4_5 import FlashErnie4_5Config
from .engine.modules import known
from .engine.step import Hidden, Step
from .generation.mixin import FlashGenerationMixin
from .hf.decoder import Decoder
from .hf.pretrained import FlashPreTrainedModel
from .hf.tasks import CausalLM, SequenceClassifier, TokenClassifier
from .layers.attention import Attention
from .layers.basic import MLP, RMSNorm


@known()
class FlashErnie4_5Layer(GradientCheckpointingLayer):
    def __init__(self, config: FlashErnie4_5Config, index: int) -> None:
        super().__init__()
        self.self_attn = Attention(config, index, config.use_bias)
        self.mlp = MLP(config.hidden_size, config.intermediate_size, config.use_bias)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden_states: Hidden, step: Step) -> Hidden:
        x = step.norm(self.input_layernorm, hidden_states)
        x = self.self_attn(x, step=step)[0]
        hidden_states = step.add(hidden_states, x)

        x = step.norm(self.post_attention_layernorm, hidden_states)
        x = step.call(self.mlp, x)
        return step.add(hidden_states, x)


class FlashErnie4_5PreTrainedModel(FlashPreTrainedModel):
    config_class = FlashErnie4_5Config
    _no_split_modules = ["FlashErnie4_5Layer"]
    _can_record_outputs = {"hidden_states": FlashErnie4_5Layer, "attentions": Attention}


class FlashErnie4_5Model(FlashErnie4_5PreTrainedModel, Decoder):
    layer_class = FlashErnie4_5Layer
    rope_stays_float32 = True


class FlashErnie4_5ForCausalLM(FlashErnie4_5PreTrainedModel, FlashGenerationMixin, CausalLM):
    decoder_class = FlashErnie4_5Model


class FlashErnie4_5ForSequenceClassification(FlashErnie4_5PreTrainedModel, SequenceClassifier):
    decoder_class = FlashErnie4_5Model


class FlashErnie4_5ForTokenClassification(FlashErnie4_5PreTrainedModel, TokenClassifier):
    decoder_class = FlashErnie4_5Model
