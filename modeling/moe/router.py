"""The router, which is float32 in every computation, and the loss that keeps it balanced."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...configuration.configuration_ernie4_5_moe import FlashErnie4_5_MoeConfig
from ..engine.modules import known
from ..layers.basic import KeepsDtype
from ..ops.experts import RouterWeights, chosen_experts


class Float32Weight(KeepsDtype):
    """Holds one weight that must stay float32, even under FSDP's mixed precision."""

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(value, "full_tensor"):
            vars(self)["master_shard"] = value
        super().__setattr__(name, value)  # type: ignore[arg-type]

    def unrounded(self, weight: Tensor) -> Tensor:
        if weight.dtype == torch.float32:
            return weight
        if "master_shard" not in vars(self):
            raise ValueError(
                f"the router was rounded to {weight.dtype}, which changes its choices; "
                "with FSDP use version 2"
            )
        # The value comes from FSDP's master, and the gradient still goes through its rounded copy.
        master = vars(self)["master_shard"].detach().to(weight.device).full_tensor()
        return master + (weight - weight.detach())

    def obstacle(self) -> str | None:
        return None if all(w.dtype == torch.float32 for w in self.parameters()) else "was rounded"


@known()
class CorrectionBias(Float32Weight):
    """About 40 with a spread of 0.01, so anything narrower than float32 erases it."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        bias = torch.zeros(1, experts, dtype=torch.float32)
        self.e_score_correction_bias = nn.Parameter(bias, requires_grad=False)

    def forward(self, probabilities: Tensor) -> Tensor:
        return probabilities + self.unrounded(self.e_score_correction_bias)


@known("top_k", "norm_min")
class Router(Float32Weight):
    def __init__(self, config: FlashErnie4_5_MoeConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(
            torch.empty(config.moe_num_experts, config.hidden_size, dtype=torch.float32)
        )
        self.moe_statics = CorrectionBias(config.moe_num_experts)
        self.top_k, self.norm_min = config.moe_k, config.moe_norm_min

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, and each token's weights and experts."""
        with torch.autocast(hidden_states.device.type, enabled=False):
            logits = F.linear(hidden_states.float(), self.unrounded(self.weight))
            weights, chosen = chosen_experts(logits, self.moe_statics, self.top_k, self.norm_min)
        return logits, weights.to(hidden_states.dtype), chosen

    def view(self) -> RouterWeights:
        bias = self.moe_statics.e_score_correction_bias.detach().flatten()
        return RouterWeights(self.weight.detach(), bias, self.top_k, self.norm_min)


def balancing_loss(router_logits: Sequence[Tensor], top_k: int, is_real: Tensor | None) -> Tensor:
    """The Switch Transformer's, over all layers' real tokens.

    It sums how often each expert is in the top k times its mean probability, and scales that by
    the number of experts. As in stock, the correction bias plays no part.
    """
    device = router_logits[0].device
    layers = [logits.to(device) for logits in router_logits]
    if is_real is not None:
        layers = [logits[is_real.flatten().to(device)] for logits in layers]
    probabilities = torch.cat(layers).softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1.0)
    return probabilities.shape[1] * (chosen.mean(0) * probabilities.mean(0)).sum()
