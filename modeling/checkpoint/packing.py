"""Sorts quantisation schemes: those that our kernels run unexpanded, and those left to
transformers."""

import re
from collections.abc import Iterable
from typing import NamedTuple, TypedDict, cast

from transformers.quantizers import AutoHfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..layers.layouts import PackedLayout
from ..ops.weights import is_supported_packing
from .files import FLOATS, Stored
from .layout import Layout, Shapes


class Rounding(TypedDict, total=False):
    """How a group's weights were rounded.

    The keys left out, such as the observer, only steer calibration.
    """

    type: str
    num_bits: int
    symmetric: bool
    strategy: str
    group_size: int | None
    actorder: str | bool | None
    dynamic: str | bool


class Group(TypedDict, total=False):
    targets: list[str]
    format: str | None
    weights: Rounding | None
    input_activations: Rounding | None
    output_activations: Rounding | None


class Scheme(TypedDict, total=False):
    """A `quantization_config`."""

    quant_method: str
    # AWQ and GPTQ:
    bits: int
    group_size: int
    version: str
    checkpoint_format: str
    zero_point: bool
    # compressed-tensors:
    format: str
    quantization_status: str
    config_groups: dict[str, Group]
    ignore: list[str] | None
    dequantize: bool
    run_compressed: bool


class Packing(NamedTuple):
    layout: PackedLayout
    bits: int
    groups: int  # in a row
    scale_dtype: str


def as_scheme(given: Scheme | QuantizationConfigMixin | None) -> Scheme:
    if given is None or isinstance(given, dict):
        return cast(Scheme, given or {})
    return given.to_dict() | {"dequantize": getattr(given, "dequantize", False)}


def method_of(scheme: Scheme) -> str | None:
    method = scheme.get("quant_method")
    return getattr(method, "value", method)


def is_quantised(name: str, tensor: Stored) -> bool:
    """Whether a tensor is anything but a weight or bias in floating point."""
    return tensor.dtype not in FLOATS or not name.endswith(("weight", "bias"))


def quantised_names(tensors: dict[str, Stored]) -> list[str]:
    """Refuses a router among them."""
    names = [name for name, tensor in tensors.items() if is_quantised(name, tensor)]
    if router := next((name for name in names if ".mlp.gate." in name), None):
        raise ValueError(
            f"{router} belongs to a quantised router; only routers in floating point can be read"
        )
    return names


# Schemes that we run


def packed_modules(
    given: Scheme | QuantizationConfigMixin,
    layout: Layout,
    wanted: Shapes,
    stored: dict[str, Stored],
) -> dict[str, Packing]:
    """The packed modules, if our kernels run all of the scheme: 4- or 8-bit integer weights."""
    scheme = as_scheme(given)
    matrices = {
        name.removesuffix(".weight"): shape for name, shape in wanted.items() if len(shape) == 2
    }
    vendors = _vendors_layout(scheme)
    words = "qweight" if vendors else "weight_packed"
    modules = [module for module in matrices if f"{module}.{words}" in stored]
    if not modules or not (vendors or _is_ours(scheme)):
        return {}
    packed, optional = {}, layout.optional(stored)
    for module in modules:
        columns = matrices[module][1]
        if vendors:
            packing = _vendors_packing(module, vendors, scheme, stored)
        else:
            packing = _stored_packing(module, columns, stored, _rounding_of(module, scheme))
        packed[module] = packing
        zeros = stored.get(f"{module}.weight_zero_point")
        has_whole_words = packing.layout == PackedLayout.SYMMETRIC or matrices[module][0] % 8 == 0
        if not has_whole_words or (zeros and zeros.dtype != "I32"):
            return {}
        is_linear = _is_linear(module) and f"{module}.weight" not in optional
        is_supported = is_supported_packing(packing.bits, columns // packing.groups, columns)
        if not is_linear or not is_supported or packing.scale_dtype == "F64":
            return {}
    if vendors:
        for module, packing in packed.items():
            _check_group_size(module, matrices[module][1], packing, scheme)
        return packed

    if (status := scheme.get("quantization_status")) != "compressed":
        raise ValueError(
            f'{modules[0]} is packed, but `quantization_status` is {status!r}, not "compressed"'
        )
    for module, (_, columns) in matrices.items():
        if module in packed:
            _check_packing(module, packed[module], columns, _rounding_of(module, scheme))
        elif (
            f"{module}.weight" in layout.held
            and _is_linear(module)
            and _rounding_of(module, scheme)
        ):
            raise ValueError(
                f"quantization_config targets {module}, but the "
                "checkpoint has no weight_packed for it"
            )
    return packed


def _is_linear(module: str) -> bool:
    return module.endswith(("_proj", "lm_head"))


def _is_ours(scheme: Scheme) -> bool:
    if method_of(scheme) != "compressed-tensors" or _asks_to_expand(scheme):
        return False
    if any(scheme.get(key) for key in ("kv_cache_scheme", "sparsity_config", "transform_config")):
        return False
    return all(_is_simple(group, scheme) for group in (scheme.get("config_groups") or {}).values())


def _is_simple(group: Group, scheme: Scheme) -> bool:
    if not isinstance(group, dict):  # a list of targets, under the name of a preset
        return False
    weights = group.get("weights") or {}
    return (
        (group.get("format") or scheme.get("format")) == "pack-quantized"
        and not group.get("input_activations")
        and not group.get("output_activations")
        and weights.get("type", "int") == "int"
        and weights.get("num_bits") in (4, 8)
        and weights.get("strategy") in ("group", "channel")
        and weights.get("actorder") not in ("group", "dynamic", True)
    )


def _vendors_layout(scheme: Scheme) -> PackedLayout | None:
    method, bits = method_of(scheme), scheme.get("bits")
    names = (scheme.get(key) for key in ("checkpoint_format", "version", "format"))
    name = next((str(getattr(name, "value", name)).lower() for name in names if name), None)
    if method == "awq" and bits == 4 and name in (None, "gemm") and scheme.get("zero_point", True):
        return PackedLayout.AWQ
    if method == "gptq" and bits in (4, 8) and name in (None, "gptq", "gptq_v2"):
        return PackedLayout(name or "gptq")
    return None


def _vendors_packing(
    module: str, layout: PackedLayout, scheme: Scheme, stored: dict[str, Stored]
) -> Packing:
    words, scales = stored[f"{module}.qweight"], stored.get(f"{module}.scales")
    if words.dtype != "I32" or not scales or len(scales.shape) != 2 or scales.dtype not in FLOATS:
        raise ValueError(
            f"{module}.qweight needs to be int32 and to have a scales matrix beside it"
        )
    return Packing(layout, scheme["bits"], scales.shape[0], scales.dtype)


def _check_group_size(module: str, columns: int, packing: Packing, scheme: Scheme) -> None:
    stated, found = scheme.get("group_size", 128), columns // packing.groups
    if (columns if stated == -1 else min(stated, columns)) != found:
        raise ValueError(
            f"{module} is packed with group_size={found}, but quantization_config says {stated}"
        )


def _stored_packing(
    module: str, columns: int, stored: dict[str, Stored], rounding: Rounding | None
) -> Packing:
    words, scales = stored[f"{module}.weight_packed"], stored.get(f"{module}.weight_scale")
    if (
        words.dtype != "I32"
        or scales is None
        or len(scales.shape) != 2
        or scales.dtype not in FLOATS
    ):
        raise ValueError(
            f"{module}.weight_packed needs to be int32 and to have a weight_scale matrix beside it"
        )
    is_symmetric = (rounding or {}).get("symmetric", True)
    layout = PackedLayout.SYMMETRIC if is_symmetric else PackedLayout.ASYMMETRIC
    return Packing(layout, words.shape[-1] * 32 // columns, scales.shape[1], scales.dtype)


def _rounding_of(module: str, scheme: Scheme) -> Rounding | None:
    """compressed-tensors' rule: `ignore` comes first, then a module's name, a pattern, and last its
    class."""
    name = module if module == "lm_head" else f"model.{module}"

    def matching(targets: Iterable[str]) -> list[str]:
        names = [target for target in targets if target in (name, module)]
        patterns = [
            target for target in targets if target.startswith("re:") and re.match(target[3:], name)
        ]
        return [*names, *sorted(patterns), *(target for target in targets if target == "Linear")]

    groups = (scheme.get("config_groups") or {}).values()
    by_target = {
        target: group["weights"] for group in groups for target in group.get("targets", ())
    }
    targets = matching(by_target)
    return by_target[targets[0]] if targets and not matching(scheme.get("ignore") or ()) else None


def _check_packing(module: str, packing: Packing, columns: int, rounding: Rounding | None) -> None:
    if rounding is None:
        raise ValueError(
            f"{module} is packed, but quantization_config's `targets` and `ignore` leave it out"
        )
    group = rounding.get("group_size") if rounding["strategy"] == "group" else columns
    settings = {
        "num_bits": (rounding["num_bits"], packing.bits),
        "group_size": (group, columns // packing.groups),
        "dynamic": (rounding.get("dynamic") or False, False),
    }
    for key, (stated, found) in settings.items():
        if stated != found:
            raise ValueError(
                f"{module} is packed with {key}={found}, but quantization_config implies {stated}"
            )


# Schemes that transformers runs


def check_readable(stored: Scheme, asked: Scheme) -> None:
    """Refuse what transformers would load as if the stored numbers were the weights."""
    if not AutoHfQuantizer.supports_quant_method(stored):
        raise ValueError(
            f"the checkpoint is quantised by {method_of(stored)!r}, "
            "which transformers does not know"
        )
    groups = (stored.get("config_groups") or {}).values()
    formats = {str(group.get("weights")) for group in groups if isinstance(group, dict)}
    if len(formats) > 1 and (_asks_to_expand(stored) or _asks_to_expand(asked)):
        raise ValueError(
            "with dequantize=True, transformers would read the checkpoint's several formats as one"
        )


def _asks_to_expand(scheme: Scheme) -> bool:
    return bool(scheme.get("dequantize")) or scheme.get("run_compressed") is False
