"""The MoE's loading rules: the form of its experts, and whether it has a multi-token head."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from ..checkpoint.contents import Contents
from ..checkpoint.layout import PREFIX
from ..checkpoint.loading import Load
from ..checkpoint.packing import is_quantised, method_of, quantised_names
from ..private import set_renamings
from .layout import HELD_MTP_NAMES, ONE_EXPERT, is_stack
from .multi_token import MultiTokenHead
from .placement import (
    EXPERTS_ON_CPU,
    gpu_and_budget,
    outgrows_memory,
    split_experts,
    why_not_on_demand,
)
from .router import CorrectionBias

# These quantisers know stacked experts. The others see only `nn.Linear` modules.
STACKING_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4")


@dataclass
class MoeContents(Contents):
    has_mtp: bool = False
    lists_experts: bool = False  # a module for each expert, not stacks
    on_demand: bool = False


class MoeLoad(Load):
    split_sizes = (*Load.split_sizes, "moe_intermediate_size")
    gpu: tuple[torch.device, float] | None = None

    def plan(self) -> MoeContents:
        packed = self.check().packed
        is_foreign = not packed and bool(self.stored_scheme or self.asked_scheme)
        lists_experts = (
            self._quantiser_needs_modules() if is_foreign else any(map(ONE_EXPERT.search, packed))
        )
        is_repacked = any(packing.layout.is_transposed for packing in packed.values())
        on_demand = self._place_experts(is_foreign, is_repacked)
        return MoeContents(
            packed, self._has_multi_token_head(), lists_experts or on_demand, on_demand
        )

    def finish(self, model: PreTrainedModel, missing: set[str], unused: set[str]) -> None:
        super().finish(model, missing, unused)
        if absent := {name for name in missing if PREFIX.sub("", name) in HELD_MTP_NAMES.values()}:
            model.base_model.mtp = None
            missing -= absent
        for module in model.modules():
            if isinstance(module, (CorrectionBias, MultiTokenHead)):
                module.requires_grad_(False)
        has_stacks = any(is_stack(name) for name, _ in model.named_parameters())
        if has_stacks and not (self.stored_scheme or self.asked_scheme):
            # Or saving would follow the source, and not the published names.
            set_renamings(model, None)
        if self.gpu:
            split_experts(model, *self.gpu)

    def _has_multi_token_head(self) -> bool:
        if not self.tensors:  # `finish` takes it out again if its weights do not turn up
            return bool(getattr(self.config, "num_nextn_predict_layers", None))
        head = {
            name: tensor
            for name, tensor in self.tensors.items()
            if PREFIX.sub("", name).startswith("mtp")
        }
        # It has no linear modules for a quantiser to fill, and it only drafts tokens.
        return bool(head) and not any(is_quantised(*item) for item in head.items())

    def _quantiser_needs_modules(self) -> bool:
        """Whether transformers' quantiser would pass over stacked experts, or misread them."""
        quantised = quantised_names(self.tensors)
        method = method_of(self.stored_scheme or self.asked_scheme)
        if method in STACKING_METHODS:
            return False
        if self.stored_scheme:
            return any(map(ONE_EXPERT.search, quantised))
        if any(map(is_stack, self.tensors)):
            raise ValueError(
                f"{method} would skip this checkpoint's stacked experts; "
                "load it and save it again, or use `exaone-ernie quantize`"
            )
        return True

    def _place_experts(self, is_foreign: bool, is_repacked: bool) -> bool:
        """Whether the experts stay in the checkpoint's files.

        By default they do if memory is short.
        """
        arguments = self.arguments
        asked, device_map = arguments.pop("experts_on_demand", None), arguments.get("device_map")
        if isinstance(device_map, dict) and "model.norm" in device_map:
            # Stock's maps lack it.
            arguments["device_map"] = {"model.mtp": device_map["model.norm"], **device_map}
        obstacle = why_not_on_demand(self.tensors, self.config.dtype, arguments)
        if is_foreign:
            obstacle = "this quantisation scheme is left to transformers"
        elif is_repacked:
            obstacle = "AWQ and GPTQ weights must be repacked in memory"

        if device_map == EXPERTS_ON_CPU:
            if asked is False:
                raise ValueError(
                    f'device_map="{EXPERTS_ON_CPU}" cannot go with experts_on_demand=False'
                )
            self.gpu = gpu_and_budget(arguments.pop("max_memory", None))
        elif asked is None:
            asked = not obstacle and outgrows_memory(self.tensors, device_map)
        if not (asked or self.gpu):
            return False
        if obstacle:
            raise ValueError(f"the experts cannot stay in the checkpoint's files: {obstacle}")
        arguments["device_map"] = None
        return True
