"""Recognises the quantised checkpoints that our kernels run without expanding them."""

from typing import Any

from .checkpoint import FLOATS, Stored
from .tensor_layout import Shapes
from .weights import is_supported_packing


def packed_modules(scheme: Any, wanted: Shapes, stored: dict[str, Stored]) -> dict[str, tuple[int, int, str]]:
    """The packed modules, if our kernels run all of the scheme: symmetric 4- or 8-bit integer weights, nothing else."""
    if not isinstance(scheme, dict) or scheme.get("quant_method") != "compressed-tensors":
        return {}
    groups = list((scheme.get("config_groups") or {}).values())
    if any(scheme.get(key) for key in ("kv_cache_scheme", "sparsity_config", "transform_config")):
        return {}
    for group in groups:
        weights = group.get("weights") or {}
        simple = weights.get("type", "int") == "int" and weights.get("symmetric", True)
        simple = simple and weights.get("actorder") not in ("group", "dynamic", True)
        simple = simple and (group.get("format") or scheme.get("format")) == "pack-quantized"
        if not simple or weights.get("num_bits") not in (4, 8) or weights.get("strategy") not in ("group", "channel"):
            return {}
        if group.get("input_activations") or group.get("output_activations"):
            return {}
    packed = {}
    for name, words in stored.items():
        module = name.removesuffix(".weight_packed")
        if module == name or f"{module}.weight" not in wanted:
            continue
        scales, columns = stored.get(f"{module}.weight_scale"), wanted[f"{module}.weight"][-1]
        if scales is None or len(scales.shape) != 2 or words.dtype != "I32":
            raise ValueError(f"{name} needs to be int32 and to have a weight_scale matrix beside it")
        bits, is_linear = words.shape[-1] * 32 // columns, module.endswith(("_proj", "lm_head"))
        if not is_linear or module.startswith("mtp_") or scales.dtype not in FLOATS[:3]:
            return {}
        if not is_supported_packing(bits, columns // scales.shape[1], columns):
            return {}
        packed[module] = bits, scales.shape[1], scales.dtype
    return packed
