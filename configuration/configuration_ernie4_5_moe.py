"""ERNIE 4.5 MoE's config."""

from typing import TYPE_CHECKING

import transformers

from .configuration_common import CheckedConfig, require, require_count, require_positive

# Keys of the older schema that stock ignores, with the values that describe the maths it runs.
LEGACY_KEYS = {
    "moe_gate_act": ("softmax",),
    "moe_use_aux_free": (True,),
    "moe_group_experts": (False,),
}


class FlashErnie4_5_MoeConfig(CheckedConfig, transformers.Ernie4_5_MoeConfig):
    if TYPE_CHECKING:
        moe_intermediate_size: int
        moe_k: int
        moe_layer_end_index: int
        moe_layer_interval: int
        moe_layer_start_index: int
        moe_norm_min: float
        moe_num_experts: int
        moe_num_shared_experts: int
        use_bias: bool

    # Stock's plan leaves the routed experts, nearly all of the weights, whole on every rank.
    base_model_tp_plan = transformers.Ernie4_5_MoeConfig.base_model_tp_plan | {
        "layers.*.mlp.experts.gate_up_proj": "packed_colwise",
        "layers.*.mlp.experts.down_proj": "rowwise",
        "layers.*.mlp.experts": "moe_tp_experts",
    }

    def is_sparse(self, layer: int) -> bool:
        in_range = self.moe_layer_start_index <= layer <= self.moe_layer_end_index
        return in_range and (layer + 1) % self.moe_layer_interval == 0

    def check(self) -> None:
        super().check()
        for key in ("moe_intermediate_size", "moe_k", "moe_num_experts", "moe_layer_interval"):
            require_count(key, getattr(self, key))
        for key in ("moe_num_shared_experts", "moe_layer_start_index", "moe_layer_end_index"):
            require_count(key, getattr(self, key), 0)
        experts = self.moe_num_experts
        require(
            self.moe_k <= experts,
            "moe_k",
            self.moe_k,
            f"there are only {experts} experts (moe_num_experts)",
        )
        if self.moe_norm_min != 0:
            require_positive("moe_norm_min", self.moe_norm_min)
        heads = getattr(self, "num_nextn_predict_layers", None)
        require(
            heads in (None, 0, 1),
            "num_nextn_predict_layers",
            heads,
            "only one multi-token head is implemented",
        )
        for key, allowed in LEGACY_KEYS.items():
            value = getattr(self, key, allowed[0])
            require(value in allowed, key, value, f"only {allowed[0]!r} is implemented")
