"""Grouped-query attention, and the angles of its RoPE."""

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...configuration.configuration_common import CheckedConfig
from ..engine.modules import known
from ..engine.step import Step
from ..ops.weights import Pairing
from ..private import attention_name
from .basic import KeepsDtype


@known("head_dim", "scaling", "attention_dropout", "training", "is_causal")
class Attention(nn.Module):
    """As ERNIE has it: no norms on the heads, and RoPE on adjacent channels."""

    def __init__(self, config: CheckedConfig, layer_idx: int, bias: bool = False) -> None:
        super().__init__()
        self.config, self.layer_idx = config, layer_idx
        self.head_dim = config.head_size
        self.scaling = self.head_dim**-0.5
        self.attention_dropout = 0.0
        self.is_causal = True
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads

        queries = config.num_attention_heads * self.head_dim
        keys = config.num_key_value_heads * self.head_dim
        self.q_proj = nn.Linear(config.hidden_size, queries, bias)
        self.k_proj = nn.Linear(config.hidden_size, keys, bias)
        self.v_proj = nn.Linear(config.hidden_size, keys, bias)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias)

    def forward(self, hidden_states: Tensor, step: Step) -> tuple[Tensor, Tensor | None]:
        if not self.is_causal:
            raise ValueError("is_causal=False is not implemented; pass a 4D attention_mask")
        projected = step.linears([self.q_proj, self.k_proj, self.v_proj], hidden_states)
        q, k, v = (x.view(*x.shape[:-1], -1, self.head_dim) for x in projected)
        q, keys, values = step.rotate_and_store(self, q, k, v)
        out, weights = step.attend(self, q, keys, values)
        step.record("attentions", weights)
        return step.linear(self.o_proj, out.flatten(-2)), weights

    @property
    def qk_norms(self) -> tuple[nn.Module, nn.Module] | None:
        return None

    @property
    def rope(self) -> Pairing | None:
        return Pairing.ADJACENT

    @property
    def dropout(self) -> float:
        return self.attention_dropout if self.training else 0.0

    @property
    def implementation(self) -> str:
        return attention_name(self.config)

    def obstacle(self) -> str | None:
        if self.dropout:
            return "has dropout"
        return None if self.scaling > 0 else "has a scaling that is not positive"


@known()
class Rope(KeepsDtype):
    """The cosines and sines of each position, as stock's `rotary_emb` gives them."""

    inv_freq: Tensor

    def __init__(self, config: CheckedConfig, stays_float32: bool = False) -> None:
        super().__init__()
        self.config, self.stays_float32 = config, stays_float32
        frequencies, self.attention_scaling = self.frequencies()
        self.register_buffer("inv_freq", frequencies, persistent=False)

    def frequencies(self, length: Tensor | None = None) -> tuple[Tensor, float]:
        rope, size = self.config.rope_parameters, self.config.head_size
        if rope["rope_type"] == "default":
            shares = torch.arange(0, size, 2, dtype=torch.float32) / size
            return 1.0 / rope["rope_theta"] ** shares, 1.0
        options = {} if length is None else {"seq_len": length.cpu()}
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.config, **options)

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        frequencies = self.inv_freq
        if self.config.rope_follows_length:
            frequencies, _ = self.frequencies(position_ids.max() + 1)
        elif frequencies.dtype != torch.float32:  # FSDP 1 rounds buffers behind our back
            frequencies, _ = self.frequencies()
        angles = position_ids[..., None].float() * frequencies.to(position_ids.device)
        angles = torch.cat((angles, angles), -1)
        cos, sin = angles.cos() * self.attention_scaling, angles.sin() * self.attention_scaling
        return (cos, sin) if self.stays_float32 else (cos.to(x.dtype), sin.to(x.dtype))


def angles_at(rope: nn.Module, positions: Tensor, device: torch.device) -> Tensor:
    """[rows, tokens, cos/sin, size / 2] in float32, as the steps take them."""
    like = torch.empty(0, dtype=torch.float32, device=device)
    cos, sin = rope(like, positions.to(device))
    half = cos.shape[-1] // 2
    return torch.stack((cos[..., :half], sin[..., :half]), -2).float()
