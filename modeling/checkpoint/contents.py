"""Holds a checkpoint's tensors against its config.

Stock would run most of these faults on random weights.
"""

from dataclasses import dataclass, field

from ...configuration.configuration_common import CheckedConfig
from .files import FLOATS, Stored
from .layout import PREFIX, Layout, Shapes, layer_of, layout_of
from .packing import Packing, packed_modules

HEAD, EMBEDDING = "lm_head.weight", "embed_tokens.weight"
PACKED_INTEGERS = ("_packed", "_shape", "_zero_point", ".qweight", ".qzeros", ".g_idx")


@dataclass
class Contents:
    """What the model must know about a checkpoint before it builds its modules."""

    packed: dict[str, Packing] = field(default_factory=dict)


def check_tensors(
    config: CheckedConfig, tensors: dict[str, Stored], check_shapes: bool = True
) -> Contents:
    """Raises an error that names the tensor at fault.

    Layers past `num_hidden_layers` and task heads are let be.
    """
    stored = {PREFIX.sub("", name): tensor for name, tensor in tensors.items()}
    full_names = {PREFIX.sub("", name): name for name in tensors}
    layout = layout_of(config)
    wanted = _wanted(config, layout, stored)

    scheme = getattr(config, "quantization_config", None)
    packed = packed_modules(scheme, layout, wanted, stored) if scheme else {}
    if scheme and not packed:  # the quantiser that knows this scheme knows its names and shapes too
        modules = {name.rpartition(".")[0] for name in stored}
        if absent := [name for name in wanted if name.rpartition(".")[0] not in modules]:
            raise ValueError(f"the checkpoint lacks the tensor model.{absent[0]}")
        return Contents()
    for module, packing in packed.items():
        rows, columns = wanted.pop(f"{module}.weight")
        shapes = packing.layout.shapes(rows, columns, packing.bits, packing.groups)
        wanted |= {f"{module}.{name}": shape for name, shape in shapes.items()}

    in_use = [name for name in stored if name in wanted or is_in_a_used_layer(name, config)]
    for name in in_use:
        is_packing = packed and name.endswith(PACKED_INTEGERS)
        if stored[name].dtype not in FLOATS and not is_packing:
            raise ValueError(
                f"{full_names[name]} in {stored[name].file} is stored as {stored[name].dtype}, "
                "but config.json has no quantization_config that says how to read it"
            )
    _check_names(
        missing=[
            name if name.startswith("lm_head") else f"model.{name}"
            for name in wanted
            if name not in stored
        ],
        extra=[full_names[name] for name in in_use if name not in wanted],
    )
    if check_shapes:
        for name, shape in wanted.items():
            _check_shape(full_names[name], stored[name], shape)
    return Contents(packed)


def is_in_a_used_layer(name: str, config: CheckedConfig) -> bool:
    layer = layer_of(name)
    return layer is not None and layer < config.num_hidden_layers and not name.endswith("inv_freq")


def _wanted(config: CheckedConfig, layout: Layout, stored: dict[str, Stored]) -> Shapes:
    wanted = layout.backbone(stored) | layout.optional(stored)
    is_language_model = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    if HEAD in stored or (is_language_model and not config.tie_word_embeddings):
        wanted[HEAD] = wanted[EMBEDDING]
        if config.tie_word_embeddings and EMBEDDING not in stored:
            del wanted[EMBEDDING]
    return wanted


def _check_names(missing: list[str], extra: list[str]) -> None:
    faults = []
    for verb, names in (("lacks", missing), ("has no place for", extra)):
        if names:
            others = f" ({len(names) - 1} more like it)" if len(names) > 1 else ""
            faults.append(f"{verb} the tensor {names[0]}{others}")
    if faults:
        raise ValueError(f"the checkpoint does not match its config: it {' and '.join(faults)}")


def _check_shape(name: str, tensor: Stored, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        hint = ". It is transposed, as in Paddle checkpoints" if tensor.shape == shape[::-1] else ""
        raise ValueError(
            f"{name} in {tensor.file} has shape {tensor.shape}, but "
            f"the config implies {shape}{hint}"
        )
