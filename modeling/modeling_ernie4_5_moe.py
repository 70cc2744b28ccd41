"""ERNIE 4.5 MoE: the dense model's layers, with a mixture of experts for the MLP after the first few."""

from ..configuration.configuration_ernie4_5_moe import FlashErnie4_5_MoeConfig
from .decoder import Decoder
from .generation import FlashGenerationMixin
from .heads import CausalLM, SequenceClassifier, TokenClassifier
from .modeling_ernie4_5 import FlashErnie4_5Layer
from .moe_pretrained import MoePreTrainedModel


class FlashErnie4_5_MoeModel(MoePreTrainedModel, Decoder):
    config_class, layer_class = FlashErnie4_5_MoeConfig, FlashErnie4_5Layer
    _no_split_modules = ["FlashErnie4_5Layer", "MultiTokenHead"]
    _keep_in_fp32_modules_strict = ["mlp.gate.weight", "e_score_correction_bias"]


class FlashErnie4_5_MoeForCausalLM(MoePreTrainedModel, CausalLM, FlashGenerationMixin):
    config_class, decoder_class = FlashErnie4_5_MoeConfig, FlashErnie4_5_MoeModel


class FlashErnie4_5_MoeForSequenceClassification(MoePreTrainedModel, SequenceClassifier):
    config_class, decoder_class = FlashErnie4_5_MoeConfig, FlashErnie4_5_MoeModel


class FlashErnie4_5_MoeForTokenClassification(MoePreTrainedModel, TokenClassifier):
    config_class, decoder_class = FlashErnie4_5_MoeConfig, FlashErnie4_5_MoeModel
