"""What the MoE's classes add to `FlashPreTrainedModel`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import initialization as init
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.core_model_loading import WeightRenaming

from ..checkpoint.adapters import AdapterConfig, Tensors
from ..checkpoint.contents import Contents
from ..hf.pretrained import FlashPreTrainedModel
from ..layers.basic import MLP
from ..private import EXPERT_MODULES
from .adapters import (
    aim_at_modules,
    alias_rule,
    fit_peft_state,
    has_expert_modules,
    sparse_mlps,
    split_pairs,
)
from .experts import ExpertList, StackedExperts
from .layout import HELD_MTP_NAMES, ONE_EXPERT, MoeLayout, unstacked
from .loading import MoeContents, MoeLoad
from .multi_token import MultiTokenHead
from .router import CorrectionBias, Router
from .saving import readable_by_stock
from .stacking import read_with_stacks
from .state import rename_experts, rename_multi_token_head

if TYPE_CHECKING:
    from transformers.modeling_utils import LoadStateDictConfig


class MoePreTrainedModel(FlashPreTrainedModel):
    """`from_pretrained` also takes `experts_on_demand`, which leaves the routed experts in the
    checkpoint's files."""

    layout_class, load_class = MoeLayout, MoeLoad

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Custom classes do not inherit stock's rules for stacking.

        Without them the experts would stay random.
        """
        super().__init_subclass__(**kwargs)
        head = [WeightRenaming(published, held) for published, held in HELD_MTP_NAMES.items()]
        rules = [*get_checkpoint_conversion_mapping("ernie4_5_moe"), *head, alias_rule()]
        register_checkpoint_conversion_mapping(cls.__name__, rules, overwrite=True)

    def finish(self, contents: Contents | None) -> None:
        super().finish(contents)
        self.register_load_state_dict_pre_hook(fit_peft_state)
        if self.base_model is self:
            self.register_load_state_dict_pre_hook(rename_multi_token_head)
            for _, mlp in sparse_mlps(self):
                mlp.register_load_state_dict_pre_hook(rename_experts)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, CorrectionBias):
            init.zeros_(module.e_score_correction_bias)
        elif isinstance(module, (Router, StackedExperts, MultiTokenHead)):
            for weight in module.parameters(recurse=False):
                if weight.ndim == 1:
                    init.ones_(weight)
                else:
                    init.normal_(weight, std=self.config.initializer_range)

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True

    def save_pretrained(self, save_directory: str | Path, *args: object, **kwargs: Any) -> None:
        with readable_by_stock(self):
            super().save_pretrained(save_directory, *args, **kwargs)

    # Experts with a module each

    def reshape_modules(self, contents: Contents) -> None:
        if isinstance(contents, MoeContents) and contents.lists_experts and self.base_model is self:
            for _, mlp in list(sparse_mlps(self)):
                mlp.experts = self._expert_modules()
                mlp.experts.on_demand = contents.on_demand
        super().reshape_modules(contents)

    def _expert_modules(self) -> ExpertList:
        EXPERT_MODULES.require()
        count, width = self.config.moe_num_experts, self.config.moe_intermediate_size
        experts = ExpertList(MLP(self.config.hidden_size, width) for _ in range(count))
        experts.engine = self.base_model.engine
        return experts

    def unstack_experts(self) -> None:
        """The new modules' weights are views of the stacks, so nothing is copied."""
        for _, mlp in list(sparse_mlps(self)):
            stacks = dict(mlp.experts.named_parameters("experts"))
            with torch.device("meta"):
                mlp.experts = self._expert_modules().train(mlp.training)
            for stack_name, stack in stacks.items():
                for name, matrix in unstacked(stack_name, stack.detach()):
                    linear = mlp.get_submodule(name.removesuffix(".weight"))
                    linear.weight = nn.Parameter(matrix, stack.requires_grad)

    def fit_adapter(self, config: AdapterConfig, tensors: Tensors) -> Tensors:
        """Modules can take any adapter, and stacks only some.

        So where the two forms meet, modules it is.
        """
        is_for_modules = any(map(ONE_EXPERT.search, tensors))
        if is_for_modules and not has_expert_modules(self):
            if not all(_is_bare(mlp.experts) for _, mlp in sparse_mlps(self)):
                raise ValueError(
                    "the adapter has tensors for each expert, but these experts "
                    "are stacked, and adapted, sharded, "
                    "quantised or offloaded; load it with PeftModel.from_pretrained"
                )
            self.unstack_experts()
        if has_expert_modules(self) and not is_for_modules:
            aim_at_modules(self, config)
            tensors = split_pairs(self, tensors)
        return super().fit_adapter(config, tensors)

    @staticmethod
    @EXPERT_MODULES.overrides
    def _load_pretrained_model(
        model: nn.Module,
        state_dict: dict[str, object] | None,
        checkpoint_files: list[str] | None,
        load_config: "LoadStateDictConfig",
        **kwargs: Any,
    ) -> object:
        """transformers' rules for stacking would claim the tensors of experts that have modules of
        their own."""
        if has_expert_modules(model):
            rules = [
                rule
                for rule in load_config.weight_mapping
                if "experts" not in str(rule.source_patterns)
            ]
            load_config = replace(load_config, weight_mapping=rules)
        elif state_dict is None and checkpoint_files:
            state_dict = read_with_stacks(model, checkpoint_files, load_config)
        return FlashPreTrainedModel._load_pretrained_model(
            model, state_dict, checkpoint_files, load_config, **kwargs
        )


def _is_bare(experts: nn.Module) -> bool:
    in_memory = all(
        type(weight) is nn.Parameter and not weight.is_meta for weight in experts.parameters()
    )
    return type(experts) is StackedExperts and in_memory
