"""A language-model loss that never holds all of the logits, and logits that exist only if someone reads them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

CHUNK = 512
# Keeps small probabilities clear of float16's underflow, as a gradient scaler would.
GRADIENT_SCALE = 16.0
# And this keeps their sum over a chunk clear of its overflow.
SUM_SCALE = 32.0


def next_token_targets(labels: Tensor, real: Tensor | None, ignore_index: int, shifted: bool) -> Tensor:
    """The label that each column predicts. Nothing is asked of padding but the next real token of its row."""
    targets = labels if shifted else F.pad(labels[:, 1:], (0, 1), value=ignore_index)
    if real is None:
        return targets
    real = real.to(labels.device)
    asked = real | (F.pad(real[:, 1:], (0, 1)) & (real.cumsum(1) > 0))
    return targets.masked_fill(~asked, ignore_index)


class SummedCrossEntropy(torch.autograd.Function):
    """Takes the gradients chunk by chunk in the forward pass, so that the logits are never computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, differentiate: bool) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden) if differentiate and ctx.needs_input_grad[0] else None
        weight_grad = (
            torch.zeros_like(weight, dtype=torch.float32) if differentiate and ctx.needs_input_grad[1] else None
        )

        def add_chunk(part: slice) -> Tensor:
            rows, wanted = hidden[part], targets[part, None]
            scores = (rows @ weight.T).float()  # worked on in place: this is the largest buffer of a training step
            scores -= scores.amax(-1, keepdim=True)
            picked, sums = scores.gather(1, wanted), scores.exp_().sum(-1, keepdim=True)
            if differentiate:
                scores = scores.scatter_add_(1, wanted, -sums).mul_(GRADIENT_SCALE / sums).to(hidden.dtype)
            if hidden_grad is not None:
                hidden_grad[part] = scores @ weight
            if weight_grad is not None:
                for target, columns in zip(weight_grad.split(16 * CHUNK), scores.split(16 * CHUNK, 1)):
                    target.add_(columns.T @ (rows / SUM_SCALE), alpha=SUM_SCALE)
            return (sums.log() - picked).sum()

        for start in range(0, len(hidden), CHUNK):
            total += add_chunk(slice(start, start + CHUNK))
        ctx.save_for_backward(hidden_grad, weight_grad)
        ctx.dtype = hidden.dtype
        return total

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        def scaled(grad: Tensor) -> Tensor:
            out = torch.empty_like(grad, dtype=ctx.dtype)
            for source, target in zip(grad.split(16 * CHUNK), out.split(16 * CHUNK)):  # no second float32 copy
                target.copy_(source.float() * (outer / GRADIENT_SCALE))
            return out

        return *(None if grad is None else scaled(grad) for grad in ctx.saved_tensors), None, None


class DeferredTensor(Tensor):
    """Computes its value at the first op that needs it. Libraries that merely cast or copy outputs do not count."""

    value: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, compute: Callable[[], Tensor], shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.value = cache(compute)  # type: ignore[attr-defined]
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, aten = kwargs or {}, torch.ops.aten
        if op in (aten._to_copy.default, aten.clone.default, aten.detach.default, aten.alias.default):
            source = args[0]
            if kwargs.get("device", source.device) == source.device:
                compute, dtype = source.value, kwargs.get("dtype") or source.dtype
                return cls(lambda: op(compute(), **kwargs), source.shape, dtype, source.device)
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.value(), (args, kwargs))
        return op(*args, **kwargs)

    # These read memory without going through an op.

    def tolist(self) -> Any:
        return self.value().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.value().numpy(force=force)

    def data_ptr(self) -> int:
        return self.value().data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.value())


class DeferredLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        # A copy, because the logits may be read after the optimiser has stepped.
        ctx.hidden, ctx.weight = states, snapshot = hidden.detach(), weight.detach().clone()
        ctx.set_materialize_grads(False)

        def compute() -> Tensor:
            with torch.autocast(states.device.type, enabled=False):
                return F.linear(states, snapshot)

        return DeferredTensor(compute, (*hidden.shape[:-1], len(weight)), hidden.dtype, hidden.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if grad is None:
            return None, None
        weight_grad = grad.flatten(0, -2).T @ ctx.hidden.flatten(0, -2) if ctx.needs_input_grad[1] else None
        return grad @ ctx.weight, weight_grad


def chunked_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, ignore_index: int, count: Tensor | int | None
) -> tuple[Tensor, Tensor]:
    """The mean loss, or the sum over `count` if it is given, and the logits."""
    device = weight.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    hidden, weight, targets = hidden.to(weight.device, dtype), weight.to(dtype), targets.to(weight.device)
    asked = targets != ignore_index
    if (outside := targets[asked & ((targets < 0) | (targets >= len(weight)))]).numel():
        raise ValueError(f"label {int(outside[0])} is outside the vocabulary of {len(weight)} tokens")
    with torch.autocast(device, enabled=False):
        total = SummedCrossEntropy.apply(hidden[asked], weight, targets[asked], torch.is_grad_enabled())
    count = asked.sum() if count is None else torch.as_tensor(count, device=total.device)
    return total / count, DeferredLogits.apply(hidden, weight)
