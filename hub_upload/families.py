"""From a config.json to the classes that run it."""

from importlib import import_module

from transformers import PreTrainedConfig, PreTrainedModel

from ..configuration.configuration_common import Json

FAMILIES = {
    "exaone4": "FlashExaone4",
    "ernie4_5": "FlashErnie4_5",
    "ernie4_5_moe": "FlashErnie4_5_Moe",
}


def causal_lm_class(config: Json) -> type[PreTrainedModel]:
    model_type = config.get("model_type")
    if model_type not in FAMILIES:
        raise ValueError(
            f"config.json: `model_type` is {model_type!r}, but only "
            f"{', '.join(FAMILIES)} are supported"
        )
    module = import_module(f"..modeling.modeling_{model_type}", __package__)
    return getattr(module, f"{FAMILIES[model_type]}ForCausalLM")


def parse_config(config: Json) -> PreTrainedConfig:
    """The checked config object for the content of a config.json."""
    return causal_lm_class(config).config_class.from_dict(dict(config))
