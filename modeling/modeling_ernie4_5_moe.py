"""ERNIE 4.5 MoE: the dense model's layers, with a mixture of experts for the MLP after the first few."""

from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ..configuration.configuration_ernie4_5_moe import FlashErnie4_5_MoeConfig
from .decoder import Decoder
from .generation import FlashGenerationMixin
from .heads import CausalLM, SequenceClassifier, TokenClassifier
from .modeling_ernie4_5 import FlashErnie4_5Layer
from .tensor_layout import MTP_NAMES


class FlashErnie4_5_MoeModel(Decoder):
    config_class, layer_class = FlashErnie4_5_MoeConfig, FlashErnie4_5Layer
    _no_split_modules = ["FlashErnie4_5Layer", "MultiTokenHead"]
    _keep_in_fp32_modules_strict = ["mlp.gate.weight", "e_score_correction_bias"]


class FlashErnie4_5_MoeForCausalLM(CausalLM, FlashGenerationMixin):
    config_class, decoder_class = FlashErnie4_5_MoeConfig, FlashErnie4_5_MoeModel


class FlashErnie4_5_MoeForSequenceClassification(SequenceClassifier):
    config_class, decoder_class = FlashErnie4_5_MoeConfig, FlashErnie4_5_MoeModel


class FlashErnie4_5_MoeForTokenClassification(TokenClassifier):
    config_class, decoder_class = FlashErnie4_5_MoeConfig, FlashErnie4_5_MoeModel


# Custom classes do not inherit stock's rules for stacking the experts; without them the experts would stay random.
for head in ("Model", "ForCausalLM", "ForSequenceClassification", "ForTokenClassification"):
    mtp_names = [WeightRenaming(published, f"mtp.{held}") for published, held in MTP_NAMES.items()]
    rules = [*get_checkpoint_conversion_mapping("ernie4_5_moe"), *mtp_names]
    register_checkpoint_conversion_mapping(f"FlashErnie4_5_Moe{head}", rules, overwrite=True)
