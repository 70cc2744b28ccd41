"""The routed experts of one layer, in their two forms."""

from collections.abc import Callable
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations import use_experts_implementation

from ...configuration.configuration_ernie4_5_moe import FlashErnie4_5_MoeConfig
from ..engine.engine import Engine
from ..engine.modules import known, view_of
from ..engine.survey import Survey
from ..layers.basic import MLP
from ..ops.experts import ExpertBank, ExpertWeights, mixed
from ..ops.weights import Matrix
from .steps import mix_on_kernels


@known()
@use_experts_implementation
class StackedExperts(nn.Module):
    """As in stock, and as PEFT, the parallel plans and `experts_implementation` expect them."""

    def __init__(self, config: FlashErnie4_5_MoeConfig) -> None:
        super().__init__()
        self.num_experts = count = config.moe_num_experts
        self.hidden_dim = width = config.hidden_size
        self.intermediate_dim = inner = config.moe_intermediate_size
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * inner, width))
        self.down_proj = nn.Parameter(torch.empty(count, width, inner))
        self.act_fn = nn.SiLU()

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        gate_ups, downs = self.gate_up_proj.unbind(), self.down_proj.unbind()

        def expert(index: int, tokens: Tensor) -> Tensor:
            if index == len(downs):  # expert parallelism's mark for another rank's expert
                return torch.zeros_like(tokens)
            gate, up = F.linear(tokens, gate_ups[index]).chunk(2, -1)
            return F.linear(self.act_fn(gate) * up, downs[index])

        return mixed(expert, x, chosen, weights)

    def view(self) -> ExpertBank:
        pairs = zip(self.gate_up_proj.detach(), self.down_proj.detach())
        return ExpertBank(
            [ExpertWeights(*map(Matrix, (*gate_up.chunk(2), down))) for gate_up, down in pairs]
        )


@known("on_demand")
class ExpertList(nn.ModuleList):
    """One module for each expert, under its published name.

    Loading then copies nothing: the weights stay packed, or stay in the checkpoint's memory-mapped
    files until a token chooses them. They may be on another device than the rest of the model.
    """

    engine: Engine
    on_demand = False
    surveyed: tuple[Survey, ExpertBank | None] | None = None

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        device, place = x.device, next(self.parameters()).device
        if place.type != "meta":
            x, chosen, weights = x.to(place), chosen.to(place), weights.to(place)
        kernels = self.engine.kernels(x)
        bank = None if kernels.is_plain else self._bank(x)
        if bank is None:
            return mixed(lambda index, tokens: self[index](tokens), x, chosen, weights).to(device)
        return mix_on_kernels(kernels, bank, x, chosen, weights, None).to(device)

    def view(self) -> ExpertBank:
        experts = []
        for mlp in self:
            linears = map(mlp.get_submodule, ("gate_proj", "up_proj", "down_proj"))
            experts.append(ExpertWeights(*(cast(Matrix, view_of(linear)) for linear in linears)))
        return ExpertBank(experts, mapped=self.on_demand)

    def obstacle(self) -> str | None:
        if not all(type(expert) is MLP for expert in self):
            return "holds other modules than MLPs"
        is_unusual = any(name.endswith(("bias", "order")) for name, _ in self.named_parameters())
        return "has experts with a bias or with reordered groups" if is_unusual else None

    def _bank(self, like: Tensor) -> ExpertBank | None:
        if self.surveyed is None or not self.surveyed[0].is_of([self], like, self.engine.call):
            survey = Survey({"experts": self}, like)
            are_plain = all(expert in survey.views for expert in self) and not self.obstacle()
            self.surveyed = survey, self.view() if are_plain else None
        return self.surveyed[1]

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"surveyed": None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.surveyed = None
        return super()._apply(fn, recurse)
