"""The MLP of a mixture-of-experts layer."""

from torch import Tensor, nn

from ...configuration.configuration_ernie4_5_moe import FlashErnie4_5_MoeConfig
from ..engine.modules import known
from ..engine.step import Step
from ..layers.basic import ALONE, MLP
from .experts import ExpertList, StackedExperts
from .router import Router
from .steps import mix, route


@known()
class SparseMLP(nn.Module):
    """Each token takes the router's choice of experts, and the shared ones: one wide MLP."""

    def __init__(self, config: FlashErnie4_5_MoeConfig) -> None:
        super().__init__()
        self.gate = Router(config)
        self.experts: StackedExperts | ExpertList = StackedExperts(config)
        inner = config.moe_num_shared_experts * config.moe_intermediate_size
        self.shared_experts = MLP(config.hidden_size, inner, config.use_bias) if inner else None

    def forward(self, hidden_states: Tensor, step: Step = ALONE) -> Tensor:
        x = hidden_states.flatten(0, -2)
        logits, weights, chosen = route(step, self.gate, x)
        step.record("router_logits", logits.unflatten(0, hidden_states.shape[:-1]))
        shared = None if self.shared_experts is None else step.call(self.shared_experts, x)
        return mix(step, self.experts, x, chosen, weights, shared).view_as(hidden_states)
