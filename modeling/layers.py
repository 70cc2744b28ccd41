"""The modules that the three families share. `fused` describes a module's weights to the kernels."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .backend import Engine
from .ops import normalized, rotated, rotation_at
from .plain import NotFusable, fusable
from .step import Step
from .weights import Block, Heads, Matrix, Mlp, Moe, Norm


class KeepsDtype(nn.Module):
    """Its tensors follow `.to(device)` but not `.to(dtype)`, just as they ignore the dtype given at load."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move_only, recurse)


@fusable("variance_epsilon")
class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.variance_epsilon = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * normalized(x, self.variance_epsilon).to(x.dtype)

    def fused(self) -> Norm:
        return Norm(self.weight.detach(), self.variance_epsilon)


@fusable("attention_scaling")
class Rope(KeepsDtype):
    inv_freq: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        frequencies, self.attention_scaling = self.frequencies()
        self.register_buffer("inv_freq", frequencies, persistent=False)

    def frequencies(self) -> tuple[Tensor, float]:
        rope, size = self.config.rope_parameters, self.config.head_size
        if rope["rope_type"] != "default":
            return ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.config)
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0

    def forward(self, positions: Tensor) -> Tensor:
        # FSDP 1 rounds buffers behind the back of `_apply`.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self.frequencies()[0]
        return rotation_at(positions, frequencies.to(positions.device), self.attention_scaling)


@fusable("bits")
class PackedLinear(KeepsDtype):
    """A linear layer in compressed-tensors' pack-quantized format, which stays packed."""

    engine: Engine

    def __init__(self, linear: nn.Linear, bits: int, groups: int, scale_dtype: torch.dtype) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bits = linear.in_features, linear.out_features, bits
        words = self.in_features * bits // 32
        self.weight_packed = nn.Parameter(torch.empty(self.out_features, words, dtype=torch.int32), False)
        self.weight_scale = nn.Parameter(torch.empty(self.out_features, groups, dtype=scale_dtype), False)
        self.weight_shape = nn.Parameter(torch.empty(2, dtype=torch.int64), False)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        out = project(self.engine, x, Matrix(self.weight_packed.detach(), self.weight_scale.detach(), self.bits))
        return out if self.bias is None else out + self.bias


def project(engine: Engine, x: Tensor, matrix: Matrix) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    if not len(rows):
        return x.new_zeros(*x.shape[:-1], matrix.rows)
    return engine.run_op(rows, matrix.format, lambda ops: ops.linear(rows, [matrix])).view(*x.shape[:-1], -1)


def matrix_of(linear: Any) -> Matrix:
    if not isinstance(linear, (nn.Linear, PackedLinear)) or linear.bias is not None:
        raise NotFusable("the kernels take only linear layers without a bias")
    if isinstance(linear, PackedLinear):
        return Matrix(linear.weight_packed.detach(), linear.weight_scale.detach(), linear.bits)
    return Matrix(linear.weight.detach())


@fusable()
class MLP(nn.Module):
    def __init__(self, config: Any, width: int, bias: bool = True) -> None:
        super().__init__()
        bias = bias and bool(getattr(config, "use_bias", False))
        self.gate_proj = nn.Linear(config.hidden_size, width, bias)
        self.up_proj = nn.Linear(config.hidden_size, width, bias)
        self.down_proj = nn.Linear(width, config.hidden_size, bias)
        self.act_fn = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))

    def fused(self) -> Mlp:
        if type(self.act_fn) is not nn.SiLU:
            raise NotFusable("an activation function was replaced")
        return Mlp(matrix_of(self.gate_proj), matrix_of(self.up_proj), matrix_of(self.down_proj))


@fusable("layer_idx", "rope", "dropout")
class Attention(nn.Module):
    """Grouped-query attention. `rope` is how channels pair up for the rotation, or None for no rotation."""

    is_causal = True

    def __init__(self, config: Any, layer_idx: int, rope: str | None, qk_norm: bool = False) -> None:
        super().__init__()
        self.config, self.layer_idx, self.rope = config, layer_idx, rope
        self.head_dim = config.head_size
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        self.train()
        bias, width = bool(getattr(config, "use_bias", False)), config.hidden_size
        self.q_proj = nn.Linear(width, config.num_attention_heads * self.head_dim, bias)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim, bias)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim, bias)
        self.o_proj = nn.Linear(config.num_attention_heads * self.head_dim, width, bias)
        self.q_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if qk_norm else None

    @property
    def window(self) -> int | None:
        return self.config.window(self.layer_idx)

    def train(self, mode: bool = True) -> Self:
        self.dropout = getattr(self.config, "attention_dropout", 0.0) if mode else 0.0
        return super().train(mode)

    def forward(self, hidden_states: Tensor, step: Step) -> tuple[Tensor, Tensor | None]:
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (projection(hidden_states).unflatten(-1, (-1, self.head_dim)) for projection in projections)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rope:
            rotation = step.rotation.to(q.device)
            q, k = rotated(q, rotation, self.rope), rotated(k, rotation, self.rope)
        out, weights = step.attend(self, q, k, v)
        return self.o_proj(out.flatten(-2)), weights

    def block(self, mlp: Mlp | Moe, norms: tuple[RMSNorm, RMSNorm], pre_norm: bool) -> Block:
        if self.dropout:
            raise NotFusable("attention dropout is on")
        q, k, v, output = map(matrix_of, (self.q_proj, self.k_proj, self.v_proj, self.o_proj))
        qk_norms = (self.q_norm.fused(), self.k_norm.fused()) if self.q_norm and self.k_norm else (None, None)
        heads = Heads(q.rows // self.head_dim, k.rows // self.head_dim, self.head_dim, self.rope, *qk_norms)
        first, second = (norm.fused() for norm in norms)
        return Block(self.layer_idx, (q, k, v), heads, self.window, output, mlp, (first, second), pre_norm)
