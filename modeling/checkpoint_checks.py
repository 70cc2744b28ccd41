"""Holds a checkpoint's tensors against its config. Stock would run most of these faults on random weights."""

import re
from dataclasses import dataclass, field
from typing import Any

from .checkpoint import FLOATS, Stored
from .checkpoint_packing import packed_modules
from .tensor_layout import Shapes, backbone_shapes, mtp_shapes

PREFIX = re.compile(r"^(model|transformer)\.")
PACKED_PARTS = ("weight_packed", "weight_scale", "weight_shape")


@dataclass
class Contents:
    """What the model must know about a checkpoint before it builds its modules."""

    has_mtp: bool | None = None  # None: as the config says
    packed: dict[str, tuple[int, int, str]] = field(default_factory=dict)  # module: bits, groups, dtype of the scales
    lists_experts: bool = False  # a module for each expert, not stacks
    on_demand: bool = False


def check_tensors(config: Any, tensors: dict[str, Stored], check_shapes: bool = True) -> Contents:
    """Raises an error that names the tensor at fault. Layers past `num_hidden_layers` and task heads are let be."""
    stored = {PREFIX.sub("", name): tensor for name, tensor in tensors.items()}
    full_names = {PREFIX.sub("", name): name for name in tensors}
    wanted = _as_stored(backbone_shapes(config), stored)
    contents = Contents(has_mtp=config.model_type == "ernie4_5_moe" and any(n.startswith("mtp_") for n in stored))
    if contents.has_mtp:
        wanted |= mtp_shapes(config)
    is_language_model = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    if "lm_head.weight" in stored or (is_language_model and not config.tie_word_embeddings):
        wanted["lm_head.weight"] = wanted["embed_tokens.weight"]
        if config.tie_word_embeddings and "embed_tokens.weight" not in stored:
            del wanted["embed_tokens.weight"]

    if scheme := getattr(config, "quantization_config", None):
        contents.packed = packed_modules(scheme, wanted, stored)
        if not contents.packed:  # the quantiser that knows this scheme knows its names and shapes too
            modules = {name.rpartition(".")[0] for name in stored}
            if absent := [name for name in wanted if name.rpartition(".")[0] not in modules]:
                raise ValueError(f"the checkpoint lacks the tensor model.{absent[0]}")
            return contents
    for module, (bits, groups, _) in contents.packed.items():
        rows, columns = wanted.pop(f"{module}.weight")
        wanted |= dict(
            zip((f"{module}.{p}" for p in PACKED_PARTS), ((rows, columns * bits // 32), (rows, groups), (2,)))
        )

    for name, tensor in stored.items():
        is_packing = contents.packed and name.endswith(("weight_packed", "weight_shape"))
        if tensor.dtype not in FLOATS and not is_packing and (name in wanted or _is_in_use(name, config)):
            raise ValueError(
                f"{full_names[name]} in {tensor.file} is stored as {tensor.dtype}, "
                "but config.json has no quantization_config that says how to read it"
            )
    missing = [name if name.startswith("lm_head") else f"model.{name}" for name in wanted if name not in stored]
    extra = [full_names[name] for name in stored if name not in wanted and _is_in_use(name, config)]
    if missing or extra:
        faults = [
            f"{verb} {_some(names)}" for verb, names in (("lacks", missing), ("has no place for", extra)) if names
        ]
        raise ValueError(f"the checkpoint does not match its config: it {' and '.join(faults)}")
    for name, shape in wanted.items() if check_shapes else ():
        if (tensor := stored[name]).shape != shape:
            hint = ". It is transposed, as in Paddle checkpoints" if tensor.shape == shape[::-1] else ""
            raise ValueError(
                f"{full_names[name]} in {tensor.file} has shape {tensor.shape}, but the config implies {shape}{hint}"
            )
    return contents


def _some(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" ({len(names) - 1} more like it)" if len(names) > 1 else "")


def _is_in_use(name: str, config: Any) -> bool:
    layer = re.match(r"layers\.(\d+)\.", name)
    return bool(layer and int(layer[1]) < config.num_hidden_layers and not name.endswith("inv_freq"))


def _as_stored(wanted: Shapes, stored: dict[str, Stored]) -> Shapes:
    """`save_original_format=False` and some trainers store the experts stacked, as they are in memory."""
    for name in [name for name in wanted if name.endswith("mlp.gate.weight")]:
        mlp, experts = name.removesuffix("gate.weight"), wanted[name][0]
        bias = "moe_statics.e_score_correction_bias"
        if f"{mlp}gate.{bias}" in stored:
            wanted[f"{mlp}gate.{bias}"] = wanted.pop(mlp + bias)
        if f"{mlp}experts.gate_up_proj" in stored:
            inner, width = wanted[f"{mlp}experts.0.gate_proj.weight"]
            wanted = {key: shape for key, shape in wanted.items() if not key.startswith(f"{mlp}experts.")}
            wanted[f"{mlp}experts.gate_up_proj"] = experts, 2 * inner, width
            wanted[f"{mlp}experts.down_proj"] = experts, width, inner
    return wanted
