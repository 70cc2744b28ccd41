"""Stacks the experts as they are read.

transformers stacks them from mapped files, which then stay in memory beside the stacks.
"""

from typing import TYPE_CHECKING

import torch
from safetensors import safe_open
from torch import nn

from ..checkpoint.layout import PREFIX
from .layout import is_stack, unstacked

if TYPE_CHECKING:
    from transformers.modeling_utils import LoadStateDictConfig


def read_with_stacks(
    model: nn.Module, files: list[str], load: "LoadStateDictConfig"
) -> dict[str, object] | None:
    """The files' tensors. None unless they go to the CPU whole and as they are."""
    places = {str(place) for place in (load.device_map or {}).values()}
    is_plain = not (load.hf_quantizer or load.device_mesh or load.disable_mmap)
    if not (is_plain and places <= {"cpu"} and files[0].endswith(".safetensors")):
        return None
    readers = [safe_open(file, "pt", backend="pread") for file in files]
    found = {PREFIX.sub("", key): (key, file) for file in readers for key in file.keys()}  # noqa: SIM118
    stacks = {name: weight for name, weight in model.named_parameters() if is_stack(name)}
    for name, weight in stacks.items():
        for part, matrix in unstacked(PREFIX.sub("", name), weight.detach()):
            key, reader = found.get(part, (None, None))
            if reader is None or reader.get_slice(key).get_shape() != list(matrix.shape):
                return None
    if not stacks:
        return None

    mapped = [safe_open(file, "pt") for file in files]
    tensors = {key: file.get_slice(key) for file in mapped for key in file.keys()}  # noqa: SIM118
    for name, weight in stacks.items():
        tensors[name] = stack = torch.empty_like(weight, device="cpu")
        for part, matrix in unstacked(PREFIX.sub("", name), stack):
            key, reader = found[part]
            matrix.copy_(reader.get_tensor(key))
            del tensors[key]
    return tensors
