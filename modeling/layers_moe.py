"""ERNIE's mixture of experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations import use_experts_implementation

from .backend import Engine
from .layers import MLP, KeepsDtype
from .ops import chosen_experts, widened
from .plain import NotFusable, fingerprint, fusable
from .weights import ExpertBank, Matrix, Mlp, Moe, Routing


class Float32Weight(KeepsDtype):
    """Holds one weight that must be float32 in every computation, even under FSDP's mixed precision."""

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(value, "full_tensor"):
            vars(self)["master_shard"] = value
        super().__setattr__(name, value)

    def unrounded(self, weight: Tensor) -> Tensor:
        if weight.dtype == torch.float32:
            return weight
        if "master_shard" not in vars(self):
            raise ValueError(
                f"the router was rounded to {weight.dtype}, which changes its choices; with FSDP use version 2"
            )
        # The value comes from FSDP's float32 master, and the gradient still goes through its rounded copy.
        return vars(self)["master_shard"].detach().to(weight.device).full_tensor() + (weight - weight.detach())


@fusable()
class CorrectionBias(Float32Weight):
    """About 40 with a spread of 0.01, so anything narrower than float32 erases it."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        self.e_score_correction_bias = nn.Parameter(torch.zeros(1, experts, dtype=torch.float32), requires_grad=False)

    def forward(self, probabilities: Tensor) -> Tensor:
        return probabilities + self.unrounded(self.e_score_correction_bias)


@fusable("top_k", "norm_min")
class Router(Float32Weight):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.moe_num_experts, config.hidden_size, dtype=torch.float32))
        self.moe_statics = CorrectionBias(config.moe_num_experts)
        self.top_k, self.norm_min = config.moe_k, config.moe_norm_min

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.float(), self.unrounded(self.weight))
            chosen, weights = chosen_experts(logits, self.moe_statics, self.top_k, self.norm_min)
        return logits, weights.to(x.dtype), chosen

    def fused(self) -> Routing:
        bias = self.moe_statics.e_score_correction_bias
        return Routing(self.weight.detach(), bias.detach().flatten(), self.top_k, self.norm_min)


def mix(experts: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of `experts(index, tokens)`, one expert at a time."""
    total = widened(torch.zeros_like(x))
    for index in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == index)
        total.index_add_(0, tokens, widened(experts(index, x[tokens])) * weights[tokens, ranks, None])
    return total.to(x.dtype)


@fusable()
@use_experts_implementation
class StackedExperts(nn.Module):
    """Stacked as in stock, which is how PEFT, the parallel plans and `experts_implementation` expect them."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.num_experts, self.hidden_dim = config.moe_num_experts, config.hidden_size
        self.intermediate_dim = config.moe_intermediate_size
        self.gate_up_proj = nn.Parameter(torch.empty(self.num_experts, 2 * self.intermediate_dim, self.hidden_dim))
        self.down_proj = nn.Parameter(torch.empty(self.num_experts, self.hidden_dim, self.intermediate_dim))
        self.act_fn = nn.SiLU()

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        gate_ups, downs = self.gate_up_proj.unbind(), self.down_proj.unbind()

        def expert(index: int, tokens: Tensor) -> Tensor:
            if index == len(downs):  # expert parallelism's mark for another rank's expert
                return torch.zeros_like(tokens)
            gate, up = F.linear(tokens, gate_ups[index]).chunk(2, -1)
            return F.linear(self.act_fn(gate) * up, downs[index])

        return mix(expert, x, chosen, weights)

    def fused(self) -> ExpertBank:
        pairs = zip(self.gate_up_proj.detach(), self.down_proj.detach())
        return ExpertBank([Mlp(*map(Matrix, (*gate_up.chunk(2), down))) for gate_up, down in pairs])


@fusable()
class ExpertList(nn.ModuleList):
    """One module for each expert, under its published name. Loading then copies nothing: the weights stay packed,
    or stay in the checkpoint's memory-mapped files until a token chooses them. They may be on another device."""

    engine: Engine
    on_demand = False
    _bank: tuple[list[object], ExpertBank] | None = None

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        try:
            marks = fingerprint(*self)
            if self._bank is None or self._bank[0] != marks:
                self._bank = marks, self.fused()
            bank = self._bank[1]
        except NotFusable:
            bank = None
        place = next(self.parameters()).device
        inputs = [t.to(x.device if place.type == "meta" else place) for t in (x.contiguous(), chosen, weights.float())]
        if bank is None or torch.is_grad_enabled():
            return mix(lambda index, tokens: self[index](tokens), *inputs).to(x.device)
        kind = tuple(matrix.format for matrix in bank.experts[0])
        return self.engine.run_op(inputs[0], kind, lambda ops: ops.experts(*inputs, bank, None)).to(x.device)  # type: ignore[call-arg, arg-type]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._bank = None
        return super()._apply(fn, recurse)

    def fused(self) -> ExpertBank:
        experts: Any = self
        return ExpertBank([expert.fused() for expert in experts], mapped=self.on_demand)


@fusable()
class SparseMLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.gate = Router(config)
        self.experts: StackedExperts | ExpertList = StackedExperts(config)
        shared_width = config.moe_num_shared_experts * config.moe_intermediate_size
        self.shared_experts = MLP(config, shared_width) if shared_width else None

    def forward(self, hidden_states: Tensor, router_logits: list[Tensor] | None = None) -> Tensor:
        x = hidden_states.flatten(0, -2)
        logits, weights, chosen = self.gate(x)
        if router_logits is not None:
            router_logits.append(logits)
        out = self.experts(x, chosen, weights)
        if self.shared_experts is not None:
            out = out + self.shared_experts(x)
        return out.view_as(hidden_states).to(x.dtype)

    def fused(self) -> Moe:
        return Moe(
            self.gate.fused(), self.experts.fused(), self.shared_experts.fused() if self.shared_experts else None
        )


def balancing_loss(router_logits: tuple[Tensor, ...], top_k: int, real: Tensor | None) -> Tensor:
    """The Switch Transformer's: over all layers' real tokens, how often each expert is in the top k times its mean
    probability, summed and scaled by the number of experts. As in stock, the correction bias plays no part."""
    device = router_logits[0].device
    layers = [logits.to(device) if real is None else logits.to(device)[real.to(device)] for logits in router_logits]
    probabilities = torch.cat(layers).softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1.0)
    return probabilities.shape[1] * (chosen.mean(0) * probabilities.mean(0)).sum()
