"""Routing and mixing experts in plain torch, which defines what their kernels must compute."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .plain import Ops, widened
from .ranks import Ranks
from .shapes import check_rows, expect
from .weights import LowRank, Matrix, OwedNorm


class RouterWeights(NamedTuple):
    weight: Tensor
    bias: Tensor
    top_k: int
    norm_min: float
    adapters: tuple[LowRank, ...] = ()

    def adapted(self, adapter: LowRank, parameter: str) -> "RouterWeights":
        return self._replace(adapters=(*self.adapters, adapter))

    def merged(self) -> Tensor:
        """The weight with its adapters. It is small."""
        changes = (scale * up.float() @ down.float() for down, up, scale in self.adapters)
        return sum(changes, self.weight)

    def check(self, x: Tensor) -> None:
        check_rows(x)
        experts = len(self.weight)
        expect(self.weight, (experts, x.shape[1]), x, torch.float32)
        expect(self.bias, (experts,), x, torch.float32)
        if not 0 < self.top_k <= experts:
            raise ValueError(f"cannot choose {self.top_k} of {experts} experts")


class ExpertWeights(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix


class ExpertBank:
    """One layer's routed experts, wherever each lies. `mapped` ones may still be on disk."""

    def __init__(self, experts: Sequence[ExpertWeights], mapped: bool = False) -> None:
        self.experts, self.mapped = experts, mapped

    @cached_property
    def addresses(self) -> Tensor:
        """[experts, gate/up/down, data/scales], so a kernel can pick experts without the host."""
        gate, _, down = self.experts[0]
        token, inner = gate.data.new_empty(0, gate.columns), gate.data.new_empty(0, gate.rows)
        for expert in self.experts:
            for matrix, like, x in zip(expert, (gate, gate, down), (token, token, inner)):
                matrix.check(x)
                if (matrix.format, matrix.rows) != (like.format, like.rows):
                    raise ValueError("the experts of a layer must share one shape and format")
        table = [[matrix.addresses for matrix in expert] for expert in self.experts]
        return torch.tensor(table, device=gate.data.device)

    @cached_property
    def ranks(self) -> Ranks | None:
        is_adapted = any(matrix.adapters for expert in self.experts for matrix in expert)
        return Ranks.of(self.experts) if is_adapted else None

    @cached_property
    def kind(self) -> tuple[object, ...]:
        return tuple(dict.fromkeys(matrix.kind for expert in self.experts for matrix in expert))

    def adapted(self, adapter: LowRank, parameter: str) -> "ExpertBank":
        """PEFT's pair for a whole stack has each expert's rows of `down` together, and its columns
        of `up` interleaved with the others'."""
        count, experts = len(self.experts), []
        downs, ups = adapter.down.chunk(count), adapter.up.unflatten(1, (-1, count)).unbind(2)
        names = ("down",) if parameter == "down_proj" else ("gate", "up")
        for expert, down, up in zip(self.experts, downs, ups):
            parts = {
                name: getattr(expert, name).adapted(LowRank(down, rows, adapter.scale), parameter)
                for name, rows in zip(names, up.chunk(len(names)))
            }
            experts.append(expert._replace(**parts))
        return ExpertBank(experts, self.mapped)

    @cached_property
    def is_aligned(self) -> bool:
        return all(matrix.data.data_ptr() % 16 == 0 for expert in self.experts for matrix in expert)

    def check(self, x: Tensor, chosen: Tensor, weights: Tensor, shared: Tensor | None) -> None:
        check_rows(x)
        gate, _, down = self.experts[0]
        gate.check(x)
        expect(x, (len(x), down.rows), x)
        expect(chosen, (len(x), chosen.shape[-1]), x, torch.int64)
        expect(weights, chosen.shape, x, torch.float32)
        expect(shared, x.shape, x)


def chosen_experts(
    logits: Tensor, add_bias: Callable[[Tensor], Tensor], top_k: int, norm_min: float
) -> tuple[Tensor, Tensor]:
    """The biased scores choose the experts; the unbiased probabilities weigh them."""
    probabilities = logits.softmax(-1)
    chosen = add_bias(probabilities).topk(top_k).indices
    weights = probabilities.gather(-1, chosen)
    return weights / weights.sum(-1, keepdim=True).clamp(min=norm_min), chosen


def mixed(
    expert: Callable[[int, Tensor], Tensor],
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    shared: Tensor | None = None,
) -> Tensor:
    """The weighted sum of `expert(index, its tokens)`, one expert at a time, plus `shared`."""
    total = widened(torch.zeros_like(x) if shared is None else shared.clone())
    for index in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == index)
        output = widened(expert(index, x[tokens]))
        total.index_add_(0, tokens, output * weights[tokens, ranks, None])
    return total.to(x.dtype)


class ExpertOps:
    """The ops that a mixture of experts adds to `ops`. Each backend overrides both."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops

    def route(
        self, x: Tensor, router: RouterWeights, owed: OwedNorm | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The float32 logits; and each token's float32 weights and its experts, both [tokens,
        top_k]. With `owed`, `x` is its output."""
        if owed:
            self.ops.settle(owed)
        logits = F.linear(x.float(), router.merged())
        return logits, *chosen_experts(logits, router.bias.add, router.top_k, router.norm_min)

    def mix(
        self, x: Tensor, chosen: Tensor, weights: Tensor, bank: ExpertBank, shared: Tensor | None
    ) -> Tensor:
        """The weighted sum of the chosen experts' outputs, plus `shared`."""

        def expert(index: int, tokens: Tensor) -> Tensor:
            gate, up, down = bank.experts[index]
            return self.ops.linear(self.ops.swiglu(tokens, gate, up), [down])

        return mixed(expert, x, chosen, weights, shared)
