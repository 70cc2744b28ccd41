"""Sorts quantisation schemes: those that our kernels run unexpanded, and those left to transformers."""

import re
from typing import Any

from transformers.quantizers import AutoHfQuantizer

from .checkpoint import FLOATS, Stored
from .tensor_layout import Shapes
from .weights import is_supported_packing

# These quantisers know stacked experts. The others see only `nn.Linear` modules.
STACKING_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4")
ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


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


def check_readable(scheme: Any, asked_scheme: Any, tensors: dict[str, Stored]) -> None:
    """Refuse what transformers would load as if the stored numbers were the weights."""
    scheme = scheme if isinstance(scheme, dict) else scheme.to_dict()
    if not AutoHfQuantizer.supports_quant_method(scheme):
        raise ValueError(f"the checkpoint is quantised by {_method(scheme)!r}, which transformers does not know")
    formats = {str(group.get("weights")) for group in (scheme.get("config_groups") or {}).values()}
    if len(formats) > 1 and (_setting(asked_scheme, "dequantize") or scheme.get("dequantize")):
        raise ValueError("with dequantize=True, transformers would read the checkpoint's several formats as one")
    if router := next((name for name in tensors if ".mlp.gate." in name and is_quantised(name, tensors)), None):
        raise ValueError(f"{router} belongs to a quantised router; only routers in floating point can be read")


def is_quantised(name: str, tensors: dict[str, Stored]) -> bool:
    """Whether a tensor is anything but a weight or bias in floating point."""
    return tensors[name].dtype not in FLOATS or not name.endswith((".weight", "bias"))


def needs_expert_modules(stored_scheme: Any, asked_scheme: Any, tensors: dict[str, Stored]) -> bool:
    """Whether transformers' quantiser would pass over stacked experts, or misread them."""
    if _method(stored_scheme or asked_scheme) in STACKING_METHODS:
        return False
    if stored_scheme:
        return any(ONE_EXPERT.search(name) and is_quantised(name, tensors) for name in tensors)
    if any(name.endswith(".experts.gate_up_proj") for name in tensors):
        raise ValueError(
            f"{_method(asked_scheme)} would skip this checkpoint's stacked experts; "
            "save it again with save_original_format=True, or use `exaone-ernie quantize`"
        )
    return True


def _method(scheme: Any) -> str | None:
    method = _setting(scheme, "quant_method")
    return getattr(method, "value", method)


def _setting(scheme: Any, key: str) -> Any:
    return scheme.get(key) if isinstance(scheme, dict) else getattr(scheme, key, None)
