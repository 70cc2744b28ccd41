"""What `from_pretrained` does before and after transformers reads the weights."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from .checkpoint import HUB_ARGUMENTS, WEIGHTS, Checkpoint, Stored
from .checkpoint_checks import PREFIX, Contents, check_tensors
from .checkpoint_packing import check_readable, is_quantised, needs_expert_modules
from .layers import MLP, PackedLinear
from .layers_moe import CorrectionBias, ExpertList, SparseMLP
from .layers_mtp import MultiTokenHead
from .placement import DTYPES, EXPERTS_ON_CPU, gpu_and_budget, outgrows_memory, split_experts, why_not_on_demand

# With these, the tensors that transformers reads are not the ones in the usual files.
OTHER_WEIGHTS = ("state_dict", "gguf_file", "variant", "key_mapping")
FROZEN = (CorrectionBias, MultiTokenHead, PackedLinear)
BACKBONE = re.compile(r"(embed_tokens|layers|norm)\.(?!.*lora_)")
SCALES = re.compile(r"layers\.(\d+)\..*_proj\.(weight[._]|scale|qzeros|g_idx)")


class Load:
    """Checks the checkpoint, and adjusts `config` and `arguments` in place for transformers."""

    def __init__(self, source: Any, config: Any, arguments: dict[str, Any], on_demand: bool | None) -> None:
        tensors = _stored_tensors(source, arguments)
        self.contents = Contents(has_mtp=False)
        if tensors is not None:
            self.contents = check_tensors(config, tensors, check_shapes=not arguments.get("ignore_mismatched_sizes"))
        stored, asked = getattr(config, "quantization_config", None), arguments.get("quantization_config")
        self.contents.lists_experts = any(".experts." in name for name in self.contents.packed)
        if self.contents.packed and asked:
            raise ValueError("the checkpoint is already quantised and runs as it is; leave out quantization_config")
        if (stored or asked) and not self.contents.packed:
            self._leave_to_transformers(stored, asked, tensors or {})
        # transformers' own quantiser would expand the weights, so it must not hear of a scheme that we run.
        self.scheme = vars(config).pop("quantization_config") if self.contents.packed else None

        device_map = arguments.get("device_map")
        self.gpu = gpu_and_budget(arguments.pop("max_memory", None)) if device_map == EXPERTS_ON_CPU else None
        obstacle = why_not_on_demand(tensors or {}, config, arguments)
        if on_demand is None:
            on_demand = not obstacle and outgrows_memory(tensors or {}, arguments)
        if self.gpu or on_demand:
            if obstacle:
                raise ValueError(f"the experts cannot stay in the checkpoint's files: {obstacle}")
            if device_map not in (None, "auto", "cpu", {"": "cpu"}, EXPERTS_ON_CPU):
                raise ValueError(f'with experts_on_demand, device_map must be "cpu" or "{EXPERTS_ON_CPU}"')
            self.contents.on_demand = self.contents.lists_experts = True
            arguments["device_map"] = None

    def _leave_to_transformers(self, stored: Any, asked: Any, tensors: dict[str, Stored]) -> None:
        if stored:
            check_readable(stored, asked, tensors)
        self.contents.lists_experts = needs_expert_modules(stored, asked, tensors)
        if any("mtp_" in name and is_quantised(name, tensors) for name in tensors):
            self.contents.has_mtp = False  # it has no linear modules for a quantiser to fill, and only drafts tokens

    def finish(self, model: Any, missing: set[str], unused: Iterable[str] = ()) -> None:
        if lacking := sorted(name for name in missing if BACKBONE.match(PREFIX.sub("", name))):
            raise ValueError(f"the checkpoint lacks the tensor {lacking[0]}")
        for name in sorted(unused):
            if (scale := SCALES.search(name)) and int(scale[1]) < model.config.num_hidden_layers:
                raise ValueError(f"transformers' quantiser did not read {name}, so the weights would be wrong")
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
    if contents.lists_experts:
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


def without_stacking(model: nn.Module, load_config: Any) -> Any:
    """transformers' rules for stacking experts would claim the tensors of experts that have modules of their own."""
    if not any(isinstance(module, ExpertList) for module in model.modules()):
        return load_config
    rules = [rule for rule in load_config.weight_mapping if not any("experts" in key for key in rule.source_patterns)]
    return replace(load_config, weight_mapping=rules)
