"""Reads PEFT's LoRA layers, so that the kernels can add their products. PEFT is not imported."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeGuard, cast

import torch
from torch import nn

from ..ops.weights import LowRank
from ..private import is_hooked, is_lora_like_linear

if TYPE_CHECKING:
    from peft.tuners.lora import Linear as LoraLayer
    from peft.tuners.lora import ParamWrapper

PEFT_LAYERS = "peft.tuners.lora.layer"
ADAPTER_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
UNUSUAL_LORA = "is a kind of LoRA that the kernels do not know"
LORA_DROPOUT = "has a LoRA with dropout"


class Adapter(NamedTuple):
    name: str
    dropout: nn.Module
    down: nn.Linear
    up: nn.Linear
    scale: float


def is_lora(module: nn.Module) -> TypeGuard["LoraLayer"]:
    """On a linear layer, a router or a stack of experts, and with PEFT's own `forward`."""
    kind = type(module)
    if kind.__module__ != PEFT_LAYERS or kind.__name__ not in ("Linear", "ParamWrapper"):
        return False
    origin = getattr(kind.forward, "__globals__", {}).get("__name__")
    return origin == PEFT_LAYERS and "lora_variant" in vars(module)


def has_lora(model: nn.Module) -> bool:
    return any(map(is_lora, model.modules()))


def active_adapters(layer: "LoraLayer") -> list[Adapter]:
    if layer.disable_adapters or layer.merged:
        return []
    downs, ups = (cast(Mapping[str, nn.Linear], table) for table in (layer.lora_A, layer.lora_B))
    return [
        Adapter(name, layer.lora_dropout[name], downs[name], ups[name], float(layer.scaling[name]))
        for name in layer.active_adapters
        if name in downs
    ]


def lora_settings(layer: "LoraLayer") -> list[object]:
    """All but the weights that decides what the layer computes."""
    marks: list[object] = [layer.disable_adapters, layer.merged, *layer.lora_variant]
    for adapter in active_adapters(layer):
        parts = adapter.dropout, adapter.down, adapter.up
        marks += *adapter, adapter.dropout.training, getattr(adapter.dropout, "p", 0)
        marks += *map(is_hooked, parts), *(vars(part).get("forward") for part in parts)
    return marks


def why_not_lora(layer: "LoraLayer") -> str | None:
    """Apart from the state of its parts as modules."""
    is_stacked = (
        hasattr(layer, "parameter_name") and cast("ParamWrapper", layer).get_param().ndim != 2
    )
    # Called while disabled, a merged layer unmerges itself.
    if (layer.disable_adapters and layer.merged) or (is_stacked and not is_lora_like_linear(layer)):
        return UNUSUAL_LORA
    adapters = active_adapters(layer)
    for name, dropout, down, up, _ in adapters:
        is_usual = type(down) is type(up) is nn.Linear and down.bias is up.bias is None
        if not is_usual or name in layer.lora_variant:
            return UNUSUAL_LORA
        dtypes = {down.weight.dtype, up.weight.dtype, adapters[0].up.weight.dtype}
        if len(dtypes) > 1 or up.weight.dtype not in ADAPTER_DTYPES:
            return UNUSUAL_LORA
        is_idle = type(dropout) is nn.Dropout and not (dropout.training and dropout.p)
        if not (is_idle or type(dropout) is nn.Identity):
            return LORA_DROPOUT
    return None


def low_ranks(layer: "LoraLayer") -> list[LowRank]:
    adapters = active_adapters(layer)
    return [LowRank(a.down.weight.detach(), a.up.weight.detach(), a.scale) for a in adapters]
