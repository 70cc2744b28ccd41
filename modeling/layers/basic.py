"""The norm and the MLP."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from ..engine.modules import known
from ..engine.step import Step
from ..ops.plain import normalized
from ..ops.weights import NormWeights

# For a module that is called on its own, outside a pass through the layers.
ALONE = Step()


class KeepsDtype(nn.Module):
    """Its tensors follow `.to(device)` but not `.to(dtype)`, as they ignore the dtype given at
    load."""

    keeps_dtype = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move_only, recurse)


@known("variance_epsilon")
class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.variance_epsilon = eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.weight * normalized(hidden_states, self.variance_epsilon).to(
            hidden_states.dtype
        )

    def view(self) -> NormWeights:
        return NormWeights(self.weight.detach(), self.variance_epsilon)


@known()
class MLP(nn.Module):
    def __init__(self, width: int, inner: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias)
        self.up_proj = nn.Linear(width, inner, bias)
        self.down_proj = nn.Linear(inner, width, bias)
        self.act_fn = nn.SiLU()

    def forward(self, x: Tensor, step: Step = ALONE) -> Tensor:
        inner = step.gated(self.act_fn, self.gate_proj, self.up_proj, x)
        return step.linear(self.down_proj, inner)
