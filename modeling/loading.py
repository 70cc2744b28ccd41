"""What `from_pretrained` does before and after transformers reads the weights."""

import re
from typing import Any

from torch import nn

from .checkpoint import HUB_ARGUMENTS, WEIGHTS, Checkpoint, Stored
from .checkpoint_checks import PREFIX, Contents, check_tensors
from .layers import MLP, PackedLinear
from .layers_moe import CorrectionBias, ExpertList, SparseMLP
from .layers_mtp import MultiTokenHead
from .placement import DTYPES, EXPERTS_ON_CPU, gpu_and_budget, outgrows_memory, split_experts, why_not_on_demand

# With these, the tensors that transformers reads are not the ones in the usual files.
OTHER_WEIGHTS = ("state_dict", "gguf_file", "variant", "key_mapping")
FROZEN = (CorrectionBias, MultiTokenHead, PackedLinear)
BACKBONE = re.compile(r"(embed_tokens|layers|norm)\.(?!.*lora_)")


class Load:
    """Checks the checkpoint, and adjusts `config` and `arguments` in place for transformers."""

    def __init__(self, source: Any, config: Any, arguments: dict[str, Any], on_demand: bool | None) -> None:
        tensors = _stored_tensors(source, arguments)
        self.contents = Contents(has_mtp=False)
        if tensors is not None:
            self.contents = check_tensors(config, tensors, check_shapes=not arguments.get("ignore_mismatched_sizes"))
        # transformers' own quantiser would expand the weights, so it must not hear of a scheme that we run.
        self.scheme = vars(config).pop("quantization_config") if self.contents.packed else None

        device_map = arguments.get("device_map")
        self.gpu = gpu_and_budget(arguments.pop("max_memory", None)) if device_map == EXPERTS_ON_CPU else None
        obstacle = why_not_on_demand(tensors or {}, arguments.get("dtype") or arguments.get("torch_dtype"))
        if getattr(config, "quantization_config", None) or arguments.get("quantization_config"):
            obstacle = "this quantisation scheme is left to transformers"
        if on_demand is None:
            on_demand = not obstacle and outgrows_memory(tensors or {}, arguments)
        if self.gpu or on_demand:
            if obstacle:
                raise ValueError(f"the experts cannot stay in the checkpoint's files: {obstacle}")
            if device_map not in (None, "auto", "cpu", {"": "cpu"}, EXPERTS_ON_CPU):
                raise ValueError(f'with experts_on_demand, device_map must be "cpu" or "{EXPERTS_ON_CPU}"')
            self.contents.on_demand, arguments["device_map"] = True, None

    def finish(self, model: Any, missing: set[str]) -> None:
        if lacking := sorted(name for name in missing if BACKBONE.match(PREFIX.sub("", name))):
            raise ValueError(f"the checkpoint lacks the tensor {lacking[0]}")
        if self.scheme:
            model.config.quantization_config = self.scheme
        for module in model.modules():
            if isinstance(module, FROZEN):
                module.requires_grad_(False)
        if self.gpu:
            split_experts(model, *self.gpu)


def _stored_tensors(source: Any, arguments: dict[str, Any]) -> dict[str, Stored] | None:
    if source is None or any(arguments.get(key) for key in OTHER_WEIGHTS) or arguments.get("use_safetensors") is False:
        return None
    checkpoint = Checkpoint(source, **{key: arguments[key] for key in HUB_ARGUMENTS if key in arguments})
    tensors = checkpoint.tensors()
    if tensors is None and "has no" not in (reason := checkpoint.why_unreadable(WEIGHTS)):
        raise ValueError(reason)
    return tensors


def reshape_modules(model: Any, contents: Contents) -> None:
    """Give a freshly built model's modules the form that the checkpoint has."""
    config = model.config
    if contents.on_demand or any(".experts." in name for name in contents.packed):
        for mlp in [module for module in model.modules() if isinstance(module, SparseMLP)]:
            experts = (MLP(config, config.moe_intermediate_size, bias=False) for _ in range(config.moe_num_experts))
            mlp.experts = ExpertList(experts)
            mlp.experts.on_demand, mlp.experts.engine = contents.on_demand, model.base_model.engine
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and (packing := contents.packed.get(PREFIX.sub("", name))):
            bits, groups, scale_dtype = packing
            packed = PackedLinear(module, bits, groups, DTYPES[scale_dtype])
            packed.engine = model.base_model.engine
            model.set_submodule(name, packed)
