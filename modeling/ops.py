"""Every op in plain torch. These define what the Numba and Triton kernels must compute.

Tokens are packed on one axis: `x` is [tokens, width] in the model's dtype, `residual` the same in float32,
and Q, K and V are [tokens, heads, size].
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention_sdpa import sdpa_attention
from .spans import Spans
from .weights import ExpertBank, Heads, Matrix, Norm, Routing


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def normalized(x: Tensor, eps: float) -> Tensor:
    x = widened(x)
    mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]  # no squared copy of x
    return x * torch.rsqrt(mean_square + eps)


def rotation_at(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """[..., cos/sin, size / 2] in float32."""
    angles = positions[..., None].float() * frequencies.float()
    return torch.stack((angles.cos(), angles.sin()), -2) * scale


def rotated(x: Tensor, rotation: Tensor, pairing: str) -> Tensor:
    cos, sin = rotation[..., None, :].unbind(-3)
    axis, shape = (-2, (2, -1)) if pairing == "halves" else (-1, (-1, 2))
    first, second = x.unflatten(-1, shape).unbind(axis)
    halves = (
        (a * cos).addcmul_(b, sin, value=sign).to(x.dtype) for a, b, sign in ((first, second, -1), (second, first, 1))
    )
    return torch.stack(list(halves), axis).flatten(-2)


def chosen_experts(
    logits: Tensor, scores_of: Callable[[Tensor], Tensor], k: int, floor: float
) -> tuple[Tensor, Tensor]:
    """The biased scores choose the experts; the unbiased probabilities weigh them."""
    probabilities = logits.softmax(-1)
    chosen = scores_of(probabilities).topk(k).indices
    weights = probabilities.gather(-1, chosen)
    return chosen, weights / weights.sum(-1, keepdim=True).clamp(min=floor)


class Ops:
    """The fused ops of a decoder layer. Each backend overrides those it has kernels for."""

    name = "torch"
    # How much cache may stay allocated after a call so that the next can reuse the steps recorded over it.
    spare_bytes = 0
    prefill_chunk = 2048
    is_asynchronous = False
    # Prompt lengths that between them take every prefill kernel.
    check_prompts: tuple[int, ...] = (20,)

    def capture(self, run: Callable[["Ops"], Tensor], device: torch.device) -> Callable[[], Tensor]:
        """A function that repeats `run`'s ops on the same memory, without `run`'s Python."""
        raise NotImplementedError

    def torch_op(self, op: Callable[..., Tensor], *inputs: object) -> Tensor:
        """Any torch computation, in a way that `capture` can see."""
        return op(*inputs)

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        """Pre-norm: add `delta` to `residual` in place, and return the norm of the sum."""
        if delta is not None:
            residual += delta
        return (normalized(residual, norm.eps) * norm.weight).to(norm.weight.dtype)

    def norm_add(self, residual: Tensor, delta: Tensor, norm: Norm) -> Tensor:
        """Post-norm: add the norm of `delta` to `residual` in place, and return the sum."""
        residual += normalized(delta, norm.eps) * norm.weight
        return residual.to(delta.dtype, copy=True)

    def linear(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        """The products with several matrices, side by side."""
        products = [F.linear(x, tile.dense(x.dtype)) for matrix in matrices for tile in matrix.tiles(x.dtype)]
        return torch.cat(products, -1) if len(products) > 1 else products[0]

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        return (F.silu(widened(self.linear(x, [gate]))) * self.linear(x, [up])).to(x.dtype)

    def rotate_store(
        self, qkv: Tensor, heads: Heads, rotation: Tensor, keys: Tensor, values: Tensor, slots: Tensor
    ) -> Tensor:
        """Norm and rotate Q and K, write K and V to their `slots`, and return Q."""

        def prepared(x: Tensor, norm: Norm | None) -> Tensor:
            x = normalized(x, norm.eps) * norm.weight if norm else x
            return (rotated(x, rotation, heads.rope) if heads.rope else x).to(qkv.dtype)

        q, k, v = qkv.unflatten(1, (-1, heads.size)).split([heads.queries, heads.keys, heads.keys], 1)
        keys[slots], values[slots] = prepared(k, heads.k_norm), v
        return prepared(q, heads.q_norm)

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
        return sdpa_attention(q, keys, values, spans)

    def route(self, x: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Each token's experts and their float32 weights, both [tokens, top_k]."""
        logits = F.linear(x.float(), routing.weight)
        return chosen_experts(logits, routing.bias.add, routing.top_k, routing.norm_min)

    def experts(self, x: Tensor, chosen: Tensor, weights: Tensor, bank: ExpertBank, shared: Tensor | None) -> Tensor:
        """The weighted sum of the chosen experts' outputs, plus `shared`."""
        total = widened(torch.zeros_like(x) if shared is None else shared.clone())
        for index in chosen.unique().tolist():
            tokens, ranks = torch.where(chosen == index)
            gate, up, down = bank.experts[index]
            output = self.linear(self.swiglu(x[tokens], gate, up), [down])
            total.index_add_(0, tokens, widened(output) * weights[tokens, ranks, None])
        return total.to(x.dtype)
