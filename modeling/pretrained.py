"""The base class of every model here: how it is built and loaded."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers import initialization as init

from ..configuration.configuration_common import CheckedConfig
from .adapters import TakesAdapters, check_loaded_adapter
from .backend import BACKENDS, DEFAULT_ATTENTION, FLASH, Backend, Engine
from .checkpoint_checks import Contents
from .layers import PackedLinear, Rope
from .loading import Load
from .placement import DTYPES
from .saving import SavesWithCode
from .tensor_layout import LAYOUTS, PREFIX, Layout


class FlashPreTrainedModel(TakesAdapters, SavesWithCode):
    """A family with loading rules of its own sets the two classes, and extends `reshape_modules` and `fit_adapter`."""

    layout_class: type[Layout] = Layout
    load_class: type[Load] = Load

    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _skip_keys_device_placement = ["cache", "past_key_values"]
    _supports_flash_attn = _supports_sdpa = _supports_flex_attn = _supports_attention_backend = True
    _can_compile_fullgraph = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__name__.endswith("ForCausalLM"):
            LAYOUTS.setdefault(cls.config_class.model_type, cls.layout)

    def __init__(self, config: PreTrainedConfig) -> None:
        config = self.own_config(config)
        config.check()
        super().__init__(config)

    @classmethod
    def own_config(cls, config: PreTrainedConfig) -> CheckedConfig:
        """Stock's config class is welcome too."""
        if hasattr(config, "head_size"):
            return config
        own = cls.config_class.from_dict(config.to_dict())
        own._attn_implementation = config._attn_implementation
        return own

    @classmethod
    def layout(cls, config: CheckedConfig) -> Layout:
        plain = cls.config_class.from_dict(config.to_dict())  # without the choice of attention, which may download
        with torch.device("meta"):
            return cls.layout_class(cls(plain))

    def finish(self, contents: Contents | None) -> None:
        """The last step of every `__init__`."""
        if contents:
            self.reshape_modules(contents)
        self.register_load_state_dict_post_hook(check_loaded_adapter)
        self.post_init()

    def reshape_modules(self, contents: Contents) -> None:
        """Give freshly built modules the form that the checkpoint has."""
        for name, module in list(self.named_modules()):
            if isinstance(module, nn.Linear) and (packing := contents.packed.get(PREFIX.sub("", name))):
                packed = PackedLinear(module, packing.bits, packing.groups, DTYPES[packing.scale_dtype])
                packed.engine = self.base_model.engine
                self.set_submodule(name, packed)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Rope):
            init.copy_(module.inv_freq, module.frequencies()[0])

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

    def _check_and_adjust_attn_implementation(
        self, attn_implementation: str | None, *args: object, **kwargs: Any
    ) -> str:
        if (attn_implementation or DEFAULT_ATTENTION).removeprefix("paged|") in (DEFAULT_ATTENTION, FLASH):
            return attn_implementation or DEFAULT_ATTENTION  # neither needs the flash-attn package
        return super()._check_and_adjust_attn_implementation(attn_implementation, *args, **kwargs)

    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        return True

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return False

    # Loading

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | Path | None,
        *args: object,
        config: PreTrainedConfig | str | Path | None = None,
        backend: str = "auto",
        adapter_name: str = "default",
        output_loading_info: bool = False,
        **kwargs: Any,
    ) -> Self | tuple[Self, dict[str, object]]:
        """As in transformers, after checking the checkpoint against its config."""
        load = cls.load_class(cls, pretrained_model_name_or_path, config, **kwargs)
        model, report = super().from_pretrained(
            load.source and load.source.name,
            load.contents,  # by position, since keywords also end up in the generation config
            *args,
            config=load.config,
            adapter_name=adapter_name,
            output_loading_info=True,
            **load.arguments,
        )
        load.finish(model, report["missing_keys"], report["unexpected_keys"])
        if load.adapter and not hasattr(model, "peft_config"):  # older versions find a folder's adapter regardless
            report["missing_keys"] |= model.load_adapter(load.adapter, adapter_name).missing_keys
        model.set_backend(backend)
        return (model, report) if output_loading_info else model
