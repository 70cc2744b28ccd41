"""The base class of every model here: how it is built and loaded."""

import copy
import os
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import initialization as init

from .backend import BACKENDS, DEFAULT_ATTENTION, FLASH, Backend, Engine
from .checkpoint import HUB_ARGUMENTS
from .checkpoint_checks import Contents
from .layers import Rope
from .layers_moe import CorrectionBias, Router, StackedExperts
from .layers_mtp import MultiTokenHead
from .loading import Load, reshape_modules, without_stacking
from .saving import SavesWithCode

NOT_FOR_THE_CONFIG = (*HUB_ARGUMENTS, "dtype", "torch_dtype", "quantization_config", "trust_remote_code", "gguf_file")


class FlashPreTrainedModel(SavesWithCode):
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _skip_keys_device_placement = ["cache", "past_key_values"]
    _supports_flash_attn = _supports_sdpa = _supports_flex_attn = _supports_attention_backend = True
    _can_compile_fullgraph = True

    def __init__(self, config: Any) -> None:
        config = self.own_config(config)
        config.check()
        super().__init__(config)

    @classmethod
    def own_config(cls, config: Any) -> Any:
        """Stock's config class is welcome too."""
        if hasattr(config, "head_size"):
            return config
        own = cls.config_class.from_dict(config.to_dict())
        own._attn_implementation = config._attn_implementation
        return own

    def finish(self, contents: Contents | None) -> None:
        """The last step of every `__init__`."""
        if contents:
            reshape_modules(self, contents)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Rope):
            init.copy_(module.inv_freq, module.frequencies()[0])
        elif isinstance(module, CorrectionBias):
            init.zeros_(module.e_score_correction_bias)
        elif isinstance(module, (Router, StackedExperts, MultiTokenHead)):
            for weight in module.parameters(recurse=False):
                if weight.ndim == 1:
                    init.ones_(weight)
                else:
                    init.normal_(weight, std=self.config.initializer_range)

    # Backends

    def set_backend(self, name: str) -> None:
        """The default, "auto", takes the fastest kernels that apply. "numba" and "triton" raise if they cannot run."""
        if name not in BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {name!r}")
        self.base_model.engine.requested = name

    @property
    def last_backend(self) -> Backend | None:
        """What the latest forward pass ran on."""
        engine: Engine = self.base_model.engine
        return engine.last

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        if (attn_implementation or DEFAULT_ATTENTION).removeprefix("paged|") in (DEFAULT_ATTENTION, FLASH):
            return attn_implementation or DEFAULT_ATTENTION  # neither needs the flash-attn package
        return super()._check_and_adjust_attn_implementation(attn_implementation, *args, **kwargs)

    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        return True

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return cls.config_class.model_type == "ernie4_5_moe"

    # Loading

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Any,
        *args: Any,
        config: Any = None,
        backend: str = "auto",
        experts_on_demand: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """As in transformers, after checking the checkpoint against its config.

        `experts_on_demand` leaves the routed experts in the checkpoint's files; by default, if memory is short.
        """
        source, hub = pretrained_model_name_or_path, {key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs}
        if not isinstance(config, PreTrainedConfig):
            passed = {key: kwargs.pop(key) for key in NOT_FOR_THE_CONFIG if key in kwargs}
            config, unused = cls.config_class.from_pretrained(
                config or source, return_unused_kwargs=True, **hub, **kwargs
            )
            kwargs = unused | passed
        config = cls.own_config(copy.deepcopy(config))
        config.check()
        check_split(config, kwargs)

        if isinstance(places := kwargs.get("device_map"), dict) and "model.norm" in places:
            kwargs["device_map"] = {"model.mtp": places["model.norm"], **places}  # maps written for stock lack it
        load, wants_report = Load(source, config, kwargs, experts_on_demand), kwargs.pop("output_loading_info", False)
        model, report = super().from_pretrained(
            source, *args, config=config, contents=load.contents, output_loading_info=True, **kwargs
        )
        load.finish(model, report["missing_keys"], report["unexpected_keys"])
        model.set_backend(backend)
        return (model, report) if wants_report else model

    @staticmethod
    def _load_pretrained_model(model: Any, state: Any, files: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
        load_config = without_stacking(model, load_config)
        return PreTrainedModel._load_pretrained_model(model, state, files, load_config, *args, **kwargs)


def check_split(config: Any, arguments: dict[str, Any]) -> None:
    """A tensor-parallel split must give every rank whole heads and an equal share of every MLP."""
    distributed = arguments.get("distributed_config")
    if (getattr(distributed, "pp_size", None) or 1) > 1:
        raise ValueError("pipeline parallelism is not implemented; use device_map or tp_size")
    automatic = int(os.environ.get("WORLD_SIZE", 1)) if arguments.get("tp_plan") else 1
    ranks = getattr(distributed, "tp_size", None) or arguments.get("tp_size") or automatic
    if ranks > 1 and getattr(config, "quantization_config", None):
        raise ValueError("a quantised checkpoint cannot be split by tensor parallelism; use device_map")
    for key in ("num_key_value_heads", "intermediate_size", "moe_intermediate_size"):
        if getattr(config, key, ranks) % ranks:
            raise ValueError(
                f"cannot split over {ranks} ranks: {key} is {getattr(config, key)}, not a multiple of {ranks}"
            )
