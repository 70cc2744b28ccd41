"""Where the routed experts live when the model is larger than the machine."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from .checkpoint import Stored
from .layers_moe import ExpertList

EXPERTS_ON_CPU = "experts_on_cpu"
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# Left free for the cache and the activations.
HEADROOM = 0.2
COPYING_OPTIONS = ("disable_mmap", "distributed_config", "tp_plan")
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


def available_memory() -> float:
    try:
        import psutil
    except ImportError:  # it comes with accelerate
        return float("inf")
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    return min(psutil.virtual_memory().available, float("inf") if limit == "max" else int(limit))


def why_not_on_demand(tensors: dict[str, Stored], config: Any, arguments: dict[str, Any]) -> str | None:
    if not any(".experts.0." in name for name in tensors):
        return "the checkpoint has no safetensors files with one tensor for each expert"
    if getattr(config, "quantization_config", None) or arguments.get("quantization_config"):
        return "this quantisation scheme is left to transformers"
    if option := next((key for key in COPYING_OPTIONS if arguments.get(key)), None):
        return f"{option} copies every weight"
    dtype = arguments.get("dtype") or arguments.get("torch_dtype") or "auto"
    dtype = config.dtype if dtype == "auto" else dtype
    unpacked = {tensor.dtype for name, tensor in tensors.items() if ".experts." in name and name.endswith(".weight")}
    for stored in map(DTYPES.get, unpacked):
        if dtype not in (None, stored, str(stored).removeprefix("torch.")):
            return f"the experts are stored as {stored}, and converting them to {dtype} would read them all"
    return None


def outgrows_memory(tensors: dict[str, Stored], arguments: dict[str, Any]) -> bool:
    """Whether `from_pretrained` with these arguments would put more on the CPU than fits there."""
    device_map = arguments.get("device_map")
    on_cpu = device_map in (None, "cpu", {"": "cpu"}) or (device_map == "auto" and not torch.accelerator.is_available())
    if not on_cpu or arguments.get("max_memory"):
        return False
    return sum(tensor.nbytes for tensor in tensors.values()) > (1 - HEADROOM) * available_memory()


def gpu_and_budget(max_memory: dict[Any, Any] | None) -> tuple[torch.device, float]:
    if not torch.cuda.is_available():
        raise ValueError(f'device_map="{EXPERTS_ON_CPU}" needs a CUDA GPU; without one, leave device_map out')
    index = torch.cuda.current_device()
    if max_memory and index in max_memory:
        from transformers.utils.hub import convert_file_size_to_int

        return torch.device("cuda", index), convert_file_size_to_int(max_memory[index])
    return torch.device("cuda", index), (1 - HEADROOM) * torch.cuda.mem_get_info(index)[0]


def split_experts(model: nn.Module, device: torch.device, budget: float) -> None:
    """Move a model from the CPU to `device`, but for the layers' routed experts that exceed `budget` bytes."""
    banks = {name: module for name, module in model.named_modules() if isinstance(module, ExpertList)}
    sizes = {name: sum(weight.nbytes for weight in bank.parameters()) for name, bank in banks.items()}
    budget -= sum(weight.nbytes for weight in model.parameters()) - sum(sizes.values())
    if budget < 0:
        raise ValueError(f"even without its routed experts, the model needs {-budget / 1e9:.1f} GB more on {device}")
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
