"""A LoRA on the routed experts comes in two forms, as the experts do.

This file turns either into the other.

On a stack, PEFT keeps one pair for all experts: A is [experts * rank, columns] and B is [rows, rank
* experts]. On experts that have a module each, every matrix has a pair of its own.
"""

import copy
import re
from collections.abc import Collection, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightRenaming

from ..checkpoint.adapters import (
    AdapterConfig,
    Tensors,
    import_peft,
    targeted_modules,
)
from .experts import ExpertList
from .layout import ONE_EXPERT, STACKS, modules_in
from .sparse_mlp import SparseMLP

T = TypeVar("T")
ON_A_STACK = re.compile(
    r"(?P<experts>.*\.mlp\.experts)(\.base_layer)*\.lora_A(?P<tail>(\.[^.]+)?\.weight)"
)
# PEFT stacks every expert's pair that it reads, whatever form the model has. Under this name they
# get past it.
ALIAS = "mlp.one_expert."


def alias_rule() -> WeightRenaming:
    return WeightRenaming(r"mlp\.experts\.(?=\d+\.\w+\.lora_)", ALIAS)


def sparse_mlps(model: nn.Module) -> Iterator[tuple[str, SparseMLP]]:
    return (
        (name, module) for name, module in model.named_modules() if isinstance(module, SparseMLP)
    )


def has_expert_modules(model: nn.Module) -> bool:
    return any(isinstance(mlp.experts, ExpertList) for _, mlp in sparse_mlps(model))


def fit_peft_state(model: PreTrainedModel, state: Tensors, prefix: str, *_: object) -> None:
    """Runs before `load_state_dict`.

    `PeftModel` has placed its layers by then, so it is our first sight of it.
    """
    if (adapter := _adapter_in(state, getattr(model, "peft_config", ()))) is None:
        return
    tensors = {
        _in_memory(name.removeprefix(prefix), adapter): tensor for name, tensor in state.items()
    }
    if not has_expert_modules(model):
        _join_pairs(model, adapter, tensors)
    elif any(map(ON_A_STACK.fullmatch, tensors)):
        aim_at_modules(model, model.peft_config[adapter])
        tensors = split_pairs(model, tensors)
    _add_missing_layers(model, adapter, tensors)
    state.clear()
    state.update({prefix + name: tensor for name, tensor in tensors.items()})


def _adapter_in(state: Tensors, adapters: Collection[str]) -> str | None:
    """Which adapter is being loaded, if that is clear.

    PEFT names it only in tensors that it has a place for.
    """
    named = [
        adapter for adapter in adapters if any(f".lora_A.{adapter}." in name for name in state)
    ]
    candidates = named or list(adapters)
    return candidates[0] if len(candidates) == 1 else None


def _in_memory(name: str, adapter: str) -> str:
    name = name.replace(ALIAS, "mlp.experts.")
    return re.sub(r"(\.mlp\..*\.lora_\w+)\.(weight|bias)$", rf"\1.{adapter}.\2", name)


# From stacks to modules


def split_pairs(model: PreTrainedModel, tensors: Tensors) -> Tensors:
    """Each stack's pair as one for every matrix.

    Gate and up get the same A, so the sums do not change.
    """
    experts, config, tensors = model.config.moe_num_experts, model.config, dict(tensors)
    for match in filter(None, map(ON_A_STACK.fullmatch, list(tensors))):
        tail = match["tail"]
        a, b = tensors.pop(match[0]), tensors.pop(match[0].replace(".lora_A", ".lora_B"))
        # A pair's name tells only in which order PEFT wrapped the stacks.
        is_gate_up = (b.shape[0], a.shape[1]) == (
            2 * config.moe_intermediate_size,
            config.hidden_size,
        )
        kind = "gate_up_proj" if is_gate_up else "down_proj"
        modules = modules_in(f"{match['experts']}.{kind}", experts)
        a_of_each = a.unflatten(0, (experts, -1)).repeat_interleave(len(STACKS[kind]), 0)
        b_of_each = b.unflatten(1, (-1, experts)).permute(2, 0, 1).flatten(0, 1).chunk(len(modules))
        for module, own_a, own_b in zip(modules, a_of_each, b_of_each):
            tensors[f"{module}.lora_A{tail}"] = own_a.clone()
            tensors[f"{module}.lora_B{tail}"] = own_b.clone(memory_format=torch.contiguous_format)
    return tensors


def aim_at_modules(model: PreTrainedModel, config: AdapterConfig) -> None:
    """Rewrite a config that targets stacks, so that it targets their modules with the same rank and
    alpha."""
    parameters = getattr(config, "target_parameters", None) or []
    stacks = [f"{name}.experts.{kind}" for name, _ in sparse_mlps(model) for kind in STACKS]
    stacks = [stack for stack in stacks if any(_is_named(stack, target) for target in parameters)]
    if not stacks:
        return
    targets = set(targeted_modules(model, config))
    for stack in stacks:
        modules = modules_in(stack, model.config.moe_num_experts)
        targets.update(modules)
        for module in modules[: len(STACKS[stack.rpartition(".")[2]])]:
            config.rank_pattern = _inherit(config.rank_pattern, config.r, stack, module)
            config.alpha_pattern = _inherit(config.alpha_pattern, config.lora_alpha, stack, module)
    for patterns in (config.rank_pattern, config.alpha_pattern):
        for unused in [pattern for pattern in patterns if pattern.endswith("gate_up_proj")]:
            del patterns[unused]

    # Short names and a list of exceptions: that is the form which PEFT can carry over to stock's
    # stacks.
    config.target_modules = {name.rpartition(".")[2] for name in targets}
    namesakes = [
        name
        for name, _ in model.named_modules()
        if name.rpartition(".")[2] in config.target_modules
    ]
    config.exclude_modules = (
        "|".join(sorted({_for_all_experts(name) for name in set(namesakes) - targets})) or None
    )
    config.layers_to_transform = config.layers_pattern = None
    config.target_parameters = [
        target for target in parameters if not any(_is_named(s, target) for s in stacks)
    ]


def _is_named(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _for_all_experts(name: str) -> str:
    return re.sub(r"experts\\\.\d+", r"experts\\.\\d+", re.escape(name))


def _setting(patterns: Mapping[str, T], default: T, name: str) -> T:
    """PEFT's rule for `rank_pattern` and `alpha_pattern`: the first pattern that the name ends
    with."""
    return next(
        (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", name)),
        default,
    )


def _inherit(patterns: dict[str, T], default: T, stack: str, module: str) -> dict[str, T]:
    value = _setting(patterns, default, stack)
    return (
        patterns
        if value == _setting(patterns, default, module)
        else {_for_all_experts(module): value} | patterns
    )


def _add_missing_layers(model: PreTrainedModel, adapter: str, tensors: Tensors) -> None:
    """PEFT takes the names of an MLP's modules for those of stacks, and may leave them out."""
    modules, ranks = dict(model.named_modules()), {}
    for name, tensor in tensors.items():
        module = name.removesuffix(f".lora_A.{adapter}.weight")
        if ".mlp." in module and module.endswith("_proj") and module in modules:
            ranks[module] = len(tensor)
    lacking = {
        name for name, rank in ranks.items() if getattr(modules[name], "r", {}).get(adapter) != rank
    }
    if not lacking:
        return
    config = model.peft_config[adapter]
    config.target_modules = {*config.target_modules, *(name.rpartition(".")[2] for name in lacking)}
    extra = copy.copy(config)
    extra.target_modules = lacking
    extra.target_parameters = extra.modules_to_save = extra.trainable_token_indices = None
    extra.layers_to_transform = extra.layer_replication = None
    _inject(model, adapter, extra)


def _inject(model: PreTrainedModel, adapter: str, config: AdapterConfig) -> None:
    """Adds layers to an adapter. Which adapters are active, and what trains, stays as it is."""
    peft = import_peft()
    active = next(module.active_adapters for module in model.modules() if hasattr(module, "lora_A"))
    trainable = [(weight, weight.requires_grad) for weight in model.parameters()]
    # It has no config, so PEFT takes the names as they are.
    same_modules = nn.ModuleDict(model.named_children())
    for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):
        setattr(same_modules, flag, getattr(model, flag, False))
    peft.inject_adapter_in_model(config, same_modules, adapter)
    peft.functional.set_adapter(model, active, inference_mode=config.inference_mode)
    for weight, requires_grad in trainable:
        weight.requires_grad_(requires_grad)


# From modules to stacks


def _join_pairs(model: PreTrainedModel, adapter: str, tensors: Tensors) -> None:
    """Move the experts' own pairs into the stacks' pairs.

    One that does not fit stays behind, and is then refused.
    """
    if not any(map(ONE_EXPERT.search, tensors)):
        return
    for name, mlp in sparse_mlps(model):
        path, wrapper = f"{name}.experts", mlp.get_submodule("experts")
        while hasattr(wrapper, "parameter_name"):  # PEFT wraps the experts once for each stack
            stack = f"{name}.experts.{wrapper.parameter_name}"
            if hasattr(wrapper.lora_A, adapter):
                tensors |= _joined(model, stack, path, adapter, tensors)
            path, wrapper = f"{path}.base_layer", wrapper.get_submodule("base_layer")


def _joined(
    model: PreTrainedModel, stack: str, path: str, adapter: str, tensors: Tensors
) -> Tensors:
    wrapper, config = model.get_submodule(path), model.peft_config[adapter]
    experts, rank = model.config.moe_num_experts, wrapper.r[adapter]
    modules = modules_in(stack, experts)
    a = torch.zeros(experts, rank, wrapper.lora_A[adapter].in_features)
    b = torch.zeros(
        len(modules), wrapper.lora_B[adapter].out_features * experts // len(modules), rank
    )
    for index, module in enumerate(modules):
        names = [f"{module}.lora_{half}.{adapter}.weight" for half in "AB"]
        if not all(name in tensors for name in names):
            continue
        own_a, own_b = (tensors[name].to(a) for name in names)
        shared_a = a[index * experts // len(modules)]
        if (rows := _room_for(own_a, shared_a)) is not None:
            shared_a[rows] = own_a
            b[index, :, rows] = (
                own_b * _scaling(config, module, len(own_a)) / wrapper.scaling[adapter]
            )
            for name in names:
                del tensors[name]
    if not a.any():
        return {}
    return {
        f"{path}.lora_A.{adapter}.weight": a.flatten(0, 1),
        f"{path}.lora_B.{adapter}.weight": b.view(experts, -1, rank).permute(1, 2, 0).flatten(1),
    }


def _room_for(own: Tensor, shared: Tensor) -> slice | None:
    """The rows of an expert's A that already hold `own`, or else the next free ones."""
    start = 0 if torch.equal(shared[: len(own)], own) else int(shared.any(1).sum())
    rows = slice(start, start + len(own))
    fits = shared[rows].shape == own.shape and (start == 0 or not shared[rows].any())
    return rows if fits else None


def _scaling(config: AdapterConfig, module: str, rank: int) -> float:
    alpha = _setting(config.alpha_pattern, config.lora_alpha, module)
    return alpha / (rank**0.5 if config.use_rslora else rank)
