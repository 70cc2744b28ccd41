"""The base class of every model here: how it is built and loaded."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig
from transformers import initialization as init

from ...configuration.configuration_common import CheckedConfig
from ..checkpoint.adapters import TakesAdapters, check_loaded_adapter
from ..checkpoint.code import auto_map
from ..checkpoint.contents import Contents
from ..checkpoint.layout import LAYOUTS, PREFIX, Layout
from ..checkpoint.loading import Load
from ..checkpoint.memory import DTYPES
from ..engine.engine import BACKENDS, FLASH, Backend, Engine
from ..layers.attention import Rope
from ..layers.layouts import PackedLayout
from ..layers.packed import PackedLinear, RepackedLinear
from ..private import FLASH_WITHOUT_PACKAGE, check_model_interface
from .saving import SavesWithCode


class FlashPreTrainedModel(TakesAdapters, SavesWithCode):
    """A family with loading rules of its own sets the two classes, and extends `reshape_modules`
    and `fit_adapter`."""

    if TYPE_CHECKING:  # transformers would take it for the config class
        config: CheckedConfig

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
        check_model_interface()
        config = self.own_config(config)
        config.check()
        super().__init__(config)
        self.register_with_auto_classes()

    @classmethod
    def own_config(cls, config: PreTrainedConfig) -> CheckedConfig:
        """Stock's config class is welcome too."""
        if hasattr(config, "head_size"):
            return config
        own = cls.config_class.from_dict(config.to_dict())
        own._attn_implementation = config._attn_implementation
        return own

    @classmethod
    def register_with_auto_classes(cls) -> None:
        """So that they take our config, as in `from_config(model.config)`.

        Stock's configs keep their models.
        """
        classes = vars(sys.modules[cls.__module__])
        for auto_name, reference in auto_map(cls.config_class).items():
            model_class = classes.get(reference.rpartition(".")[2])
            if model_class and auto_name != "AutoConfig":
                auto_class = getattr(transformers, auto_name)
                auto_class.register(cls.config_class, model_class, exist_ok=True)

    @classmethod
    def layout(cls, config: CheckedConfig) -> Layout:
        # Without the choice of attention, which may download.
        plain = cls.config_class.from_dict(config.to_dict())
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
            packing = contents.packed.get(PREFIX.sub("", name))
            if packing and isinstance(module, nn.Linear):
                scale_dtype = DTYPES[packing.scale_dtype]
                kind = PackedLinear if packing.layout == PackedLayout.SYMMETRIC else RepackedLinear
                packed = kind(module, packing.layout, packing.bits, packing.groups, scale_dtype)
                packed.engine = self.base_model.engine
                self.set_submodule(name, packed)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if not isinstance(module, PackedLinear):
            super()._init_weights(module)
        if isinstance(module, Rope):
            init.copy_(module.inv_freq, module.frequencies()[0])

    # Backends

    def set_backend(self, name: str) -> None:
        """The default, "auto", takes the fastest kernels that apply. "numba" and "triton" raise if
        they cannot run."""
        if name not in BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {name!r}")
        self.base_model.engine.requested = name

    def set_drafts(self, drafts: bool) -> None:
        """Whether `generate()` may draft tokens. That changes only its speed and its memory."""
        if not isinstance(drafts, bool):
            raise ValueError(f"drafts must be True or False, not {drafts!r}")
        self.base_model.engine.drafts = drafts
        if not drafts:
            self.base_model.engine.experience = None  # and with it the 4-bit copy

    @property
    def last_backend(self) -> Backend | None:
        """What the latest forward pass ran on."""
        engine: Engine = self.base_model.engine
        return engine.last

    @FLASH_WITHOUT_PACKAGE.overrides
    def _check_and_adjust_attn_implementation(
        self, attn_implementation: str | None, *args: object, **kwargs: Any
    ) -> str:
        if attn_implementation and attn_implementation.removeprefix("paged|") == FLASH:
            return attn_implementation  # we need no flash-attn package for it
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
        drafts: bool = True,
        adapter_name: str = "default",
        output_loading_info: bool = False,
        **kwargs: Any,
    ) -> Self | tuple[Self, dict[str, object]]:
        """As in transformers, after checking the checkpoint against its config."""
        check_model_interface()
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
        # Older versions find a folder's adapter regardless.
        if load.adapter and not hasattr(model, "peft_config"):
            report["missing_keys"] |= model.load_adapter(load.adapter, adapter_name).missing_keys
        model.set_backend(backend)
        model.set_drafts(drafts)
        return (model, report) if output_loading_info else model
