"""Every op in plain torch. These define what the Numba and Triton kernels must compute.

Tokens are packed on one axis: `x` is [tokens, width] in the model's dtype, `residual` the same in
float32, and Q, K and V are [tokens, heads, size].
"""

import threading
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .sdpa import sdpa_attention
from .spans import Spans
from .weights import Destination, Matrix, NormWeights, OwedNorm, Pairing, Rotation

# A capture claims the device's random generator, so another thread's sampling has to wait for it.
CAPTURE_LOCK = threading.Lock()


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def normalized(x: Tensor, eps: float) -> Tensor:
    x = widened(x)
    # No squared copy of x.
    mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
    return x * torch.rsqrt(mean_square + eps)


def rotated(x: Tensor, angles: Tensor, pairing: Pairing) -> Tensor:
    """RoPE on [..., heads, size], by `angles` [..., cos/sin, size / 2]."""
    cos, sin = angles[..., None, :].unbind(-3)
    axis, shape = (-2, (2, -1)) if pairing == Pairing.HALVES else (-1, (-1, 2))
    first, second = x.unflatten(-1, shape).unbind(axis)
    turned_first = (first * cos).addcmul_(second, sin, value=-1).to(x.dtype)
    turned_second = (second * cos).addcmul_(first, sin).to(x.dtype)
    return torch.stack((turned_first, turned_second), axis).flatten(-2)


class Ops:
    """The fused ops of a decoder layer. Each backend overrides those it has kernels for."""

    name = "torch"
    # How much cache may stay allocated after a call so that the next can reuse the steps recorded
    # over it.
    spare_bytes = 0
    prefill_chunk = 2048
    is_asynchronous = False
    folds_norms = False  # of a single token, into the product after them
    # Above each of these numbers of tokens, an op may take other kernels.
    size_steps: tuple[int, ...] = (1,)

    @staticmethod
    def tokens_alike(dtype: torch.dtype) -> int:
        """How many tokens of a row give the same bits in one pass as they do one by one."""
        return 1

    def capture(self, run: Callable[["Ops"], Tensor], device: torch.device) -> Callable[[], Tensor]:
        """A function that repeats `run`'s ops on the same memory, without `run`'s Python."""
        raise NotImplementedError

    def torch_op(self, op: Callable[..., Tensor], *inputs: object) -> Tensor:
        """Any torch computation, in a way that `capture` can see."""
        return op(*inputs)

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: NormWeights) -> Tensor:
        """Pre-norm: add `delta` to `residual` in place, and return the norm of the sum."""
        if delta is not None:
            residual += delta
        return (normalized(residual, norm.eps) * norm.weight).to(norm.weight.dtype)

    def norm_add(self, residual: Tensor, delta: Tensor, norm: NormWeights) -> Tensor:
        """Post-norm: add the norm of `delta` to `residual` in place, and return the sum."""
        residual += normalized(delta, norm.eps) * norm.weight
        return residual.to(delta.dtype, copy=True)

    def settle(self, owed: OwedNorm) -> None:
        total, delta, new_total, out, norm, is_pre_norm = owed
        new_total.copy_(total)
        if is_pre_norm or delta is None:
            out.copy_(self.add_norm(new_total, delta, norm))
        else:
            out.copy_(self.norm_add(new_total, delta, norm))

    def normed_products(self, owed: OwedNorm, matrices: Sequence[Matrix], is_gated: bool) -> Tensor:
        """`settle`, and then `swiglu` or `linear` of its result."""
        self.settle(owed)
        return self.swiglu(owed.out, *matrices) if is_gated else self.linear(owed.out, matrices)

    def linear(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        """The products with several matrices, side by side, with their biases and adapters."""
        if any(matrix.order is not None for matrix in matrices):
            out = self.torch_op(torch.cat, [self._reordered_product(x, m) for m in matrices], -1)
        elif all(matrix.bias is None for matrix in matrices):
            out = self.products(x, matrices)
        else:  # torch adds a bias before it rounds, and no published model has one
            out = self.torch_op(Ops().products, x, matrices)
        if any(matrix.adapters for matrix in matrices):
            self.add_adapters(x, matrices, out)
        return out

    def _reordered_product(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.order is not None:
            x = self.torch_op(torch.index_select, x, 1, matrix.order)
        return self.linear(x, [matrix._replace(order=None, adapters=())])

    def products(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        products = [
            F.linear(x, tile.dense(x.dtype), None if tile.bias is None else tile.bias.to(x.dtype))
            for matrix in matrices
            for tile in matrix.tiles(x.dtype)
        ]
        return torch.cat(products, -1) if len(products) > 1 else products[0]

    def add_adapters(self, x: Tensor, matrices: Sequence[Matrix], out: Tensor) -> None:
        """As in PEFT, they compute in their own dtype, and their sum with `out` is rounded once."""
        for matrix, columns in zip(matrices, out.split([matrix.rows for matrix in matrices], 1)):
            total = columns
            for down, up, scale in matrix.adapters:
                total = torch.add(
                    total, F.linear(F.linear(x.to(down.dtype), down), up), alpha=scale
                )
            columns.copy_(total)

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        return (F.silu(widened(self.linear(x, [gate]))) * self.linear(x, [up])).to(x.dtype)

    def rotate_store(
        self, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, to: Destination
    ) -> Tensor:
        """Norm and rotate Q and K, write K and V to their slots, and return Q."""

        def prepared(x: Tensor, norm: NormWeights | None) -> Tensor:
            if norm:
                x = normalized(x, norm.eps) * norm.weight
            if rotation.pairing:
                x = rotated(x, rotation.angles, rotation.pairing)
            return x.to(v.dtype)

        q_norm, k_norm = rotation.norms or (None, None)
        to.keys[to.slots] = prepared(k, k_norm)
        to.values[to.slots] = v
        return prepared(q, q_norm)

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans, scale: float) -> Tensor:
        return sdpa_attention(q, keys, values, spans, scale)
