"""ERNIE's multi-token head, which drafts token t + 2 from the hidden state at t and token t + 1."""

from typing import Any

import torch
from torch import Tensor, nn

from .backend import Route
from .context import OwnContext
from .fused import Stack
from .graphs import Runner
from .ops import Ops
from .plain import fusable
from .tensor_layout import MTP_NAMES, mtp_shapes
from .weights import Block, Heads, Matrix, Mlp, Norm


@fusable()
class MultiTokenHead(nn.Module):
    """Bare, frozen weights rather than layers, so that adapters aimed at `q_proj` and optimisers pass it by."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        for published, shape in mtp_shapes(config).items():
            self.register_parameter(MTP_NAMES[published], nn.Parameter(torch.empty(shape), requires_grad=False))

    def forward(self, embeddings: Tensor, hidden: Tensor, context: OwnContext, route: Route, rope: Any) -> Tensor:
        """Packed tokens in, and out the states that the model's own final norm and head turn into logits.

        `rope` is the model's frequencies and their scale.
        """
        if route.runner is None:
            runner, attention = Runner(self._stack(*rope), Ops), "sdpa"
        else:
            runner, attention = route.runner.companion(lambda: self._stack(*rope)), route.attention
        ops, merge = runner.make_ops(), self._matrix("merge")
        halves = [
            ops.add_norm(x.to(merge.data.device, torch.float32), None, self._norm(name))
            for x, name in ((embeddings, "embedding_norm"), (hidden, "hidden_norm"))
        ]
        return runner(ops.linear(torch.cat(halves, -1), [merge]), context, attention)

    def _matrix(self, name: str) -> Matrix:
        return Matrix(getattr(self, name + "_weight").detach())

    def _norm(self, name: str) -> Norm:
        return Norm(self._matrix(name).data, self.config.rms_norm_eps)

    def _stack(self, frequencies: Tensor, rope_scale: float) -> Stack:
        q, k, v, output, gate, up, down = map(self._matrix, ("q", "k", "v", "o", "gate", "up", "down"))
        heads = Heads(
            self.config.num_attention_heads, self.config.num_key_value_heads, self.config.head_size, "adjacent"
        )
        norms = self._norm("attention_norm"), self._norm("mlp_norm")
        block = Block(0, (q, k, v), heads, None, output, Mlp(gate, up, down), norms, pre_norm=True)
        return Stack([block], None, frequencies.to(q.data.device), rope_scale)
