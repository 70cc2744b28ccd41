"""Where the routed experts live when the model is larger than the machine."""

from collections.abc import Mapping

import torch
from torch import nn
from transformers.utils.hub import convert_file_size_to_int

from ..checkpoint.files import Stored
from ..checkpoint.memory import DTYPES, HEADROOM, fits_in_memory
from .experts import ExpertList

EXPERTS_ON_CPU = "experts_on_cpu"
ON_CPU = (None, "cpu", torch.device("cpu"), {"": "cpu"})
COPYING_OPTIONS = ("disable_mmap", "distributed_config", "tp_plan", "tp_size")


def why_not_on_demand(
    tensors: dict[str, Stored], default_dtype: torch.dtype | None, arguments: Mapping[str, object]
) -> str | None:
    if not any(".experts.0." in name for name in tensors):
        return "the checkpoint has no safetensors files with one tensor for each expert"
    if option := next((key for key in COPYING_OPTIONS if arguments.get(key)), None):
        return f"{option} copies every weight"
    device_map = arguments.get("device_map")
    if device_map not in (*ON_CPU, "auto", EXPERTS_ON_CPU):
        return f'device_map must be "cpu" or "{EXPERTS_ON_CPU}"'
    if arguments.get("max_memory") and device_map != EXPERTS_ON_CPU:
        return f'max_memory applies only with device_map="{EXPERTS_ON_CPU}"'

    dtype = arguments.get("dtype") or arguments.get("torch_dtype") or "auto"
    dtype = default_dtype if dtype == "auto" else dtype
    unpacked = {
        tensor.dtype
        for name, tensor in tensors.items()
        if ".experts." in name and name.endswith(".weight")
    }
    for stored in map(DTYPES.get, unpacked):
        if dtype not in (None, stored, str(stored).removeprefix("torch.")):
            return (
                f"the experts are stored as {stored}, and converting "
                f"them to {dtype} would read them all"
            )
    return None


def outgrows_memory(tensors: dict[str, Stored], device_map: object) -> bool:
    """Whether `from_pretrained` would put more on the CPU than fits there."""
    on_cpu = device_map in ON_CPU or (device_map == "auto" and not torch.accelerator.is_available())
    return on_cpu and not fits_in_memory(sum(tensor.nbytes for tensor in tensors.values()))


def gpu_and_budget(max_memory: dict[int | str, int | str] | None) -> tuple[torch.device, float]:
    if not torch.cuda.is_available():
        raise ValueError(
            f'device_map="{EXPERTS_ON_CPU}" needs a CUDA GPU; without one, leave device_map out'
        )
    index = torch.cuda.current_device()
    if max_memory and index in max_memory:
        return torch.device("cuda", index), convert_file_size_to_int(max_memory[index])
    return torch.device("cuda", index), (1 - HEADROOM) * torch.cuda.mem_get_info(index)[0]


def split_experts(model: nn.Module, device: torch.device, budget: float) -> None:
    """Move a model from the CPU to `device`, but for the layers' routed experts that exceed
    `budget` bytes."""
    banks = {
        name: module for name, module in model.named_modules() if isinstance(module, ExpertList)
    }
    sizes = {
        name: sum(weight.nbytes for weight in bank.parameters()) for name, bank in banks.items()
    }
    budget -= sum(weight.nbytes for weight in model.parameters()) - sum(sizes.values())
    if budget < 0:
        raise ValueError(
            "even without its routed experts, the model needs "
            f"{-budget / 1e9:.1f} GB more on {device}"
        )
    staying = []
    for name, bank in banks.items():
        budget -= sizes[name]
        bank.on_demand = budget < 0
        if bank.on_demand:
            staying.append(name)
            model.set_submodule(name, nn.Identity())
    model.to(device)
    for name in staying:
        model.set_submodule(name, banks[name])
