"""A linear layer in compressed-tensors' pack-quantized format, which stays packed."""

import torch
from torch import Tensor, nn

from ..engine.engine import Engine
from ..engine.modules import known
from ..ops.weights import Matrix
from .basic import KeepsDtype


@known("bits")
class PackedLinear(KeepsDtype):
    engine: Engine

    def __init__(self, linear: nn.Linear, bits: int, groups: int, scale_dtype: torch.dtype) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bits = (
            linear.in_features,
            linear.out_features,
            bits,
        )
        rows, words = self.out_features, self.in_features * bits // 32
        self.weight_packed = nn.Parameter(torch.empty(rows, words, dtype=torch.int32), False)
        self.weight_scale = nn.Parameter(torch.empty(rows, groups, dtype=scale_dtype), False)
        self.weight_shape = nn.Parameter(torch.empty(2, dtype=torch.int64), False)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        out = self.engine.kernels(x).linear(x, [self.view()])
        return out if self.bias is None else out + self.bias

    def view(self) -> Matrix:
        return Matrix(self.weight_packed.detach(), self.weight_scale.detach(), self.bits)

    def obstacle(self) -> str | None:
        return None if self.bias is None else "has a bias"
