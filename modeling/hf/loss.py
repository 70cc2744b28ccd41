"""A language-model loss that never holds all of the logits, and logits that exist only if someone
reads them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol, Self, SupportsIndex

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..private import tensor_without_memory

CHUNK = 512
# Keeps small probabilities clear of float16's underflow, as a gradient scaler would.
GRADIENT_SCALE = 16.0
# And this keeps their sum over a chunk clear of its overflow.
SUM_SCALE = 32.0


def next_token_targets(
    labels: Tensor,
    shifted: Tensor | None,
    shape: torch.Size,
    is_real: Tensor | None,
    ignore_index: int,
) -> Tensor:
    """The label that each column predicts.

    Nothing is asked of padding but its row's next real token.
    """
    labels = (labels if shifted is None else shifted).reshape(shape[0], -1)
    if labels.shape != shape:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}, but the logits cover {tuple(shape)}"
        )
    targets = (
        F.pad(labels[:, 1:], (0, 1), value=ignore_index) if shifted is None else labels.contiguous()
    )
    if is_real is None or is_real.shape != shape:
        return targets
    is_real = is_real.to(labels.device)
    asked = is_real | (F.pad(is_real[:, 1:], (0, 1)) & (is_real.cumsum(1) > 0))
    return targets.masked_fill(~asked, ignore_index)


class Saved(Protocol):
    """What autograd keeps between a function's forward and backward pass."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor | None, ...]
    dtype: torch.dtype
    hidden: Tensor
    weight: Tensor

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


class SummedCrossEntropy(torch.autograd.Function):
    """Takes the gradients chunk by chunk in the forward pass, so that the logits are never computed
    twice."""

    @staticmethod
    def forward(
        ctx: Saved, hidden: Tensor, weight: Tensor, targets: Tensor, differentiate: bool
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = (
            torch.empty_like(hidden) if differentiate and ctx.needs_input_grad[0] else None
        )
        weight_grad = (
            torch.zeros_like(weight, dtype=torch.float32)
            if differentiate and ctx.needs_input_grad[1]
            else None
        )

        def add_chunk(part: slice) -> Tensor:
            rows, wanted = hidden[part], targets[part, None]
            # Worked on in place: this is the largest buffer of a training step.
            scores = (rows @ weight.T).float()
            scores -= scores.amax(-1, keepdim=True)
            picked, sums = scores.gather(1, wanted), scores.exp_().sum(-1, keepdim=True)
            if differentiate:
                scores = (
                    scores.scatter_add_(1, wanted, -sums)
                    .mul_(GRADIENT_SCALE / sums)
                    .to(hidden.dtype)
                )
            if hidden_grad is not None:
                hidden_grad[part] = scores @ weight
            if weight_grad is not None:
                for target, columns in zip(
                    weight_grad.split(16 * CHUNK), scores.split(16 * CHUNK, 1)
                ):
                    target.add_(columns.T @ (rows / SUM_SCALE), alpha=SUM_SCALE)
            return (sums.log() - picked).sum()

        for start in range(0, len(hidden), CHUNK):
            total += add_chunk(slice(start, start + CHUNK))
        ctx.save_for_backward(hidden_grad, weight_grad)
        ctx.dtype = hidden.dtype
        return total

    @staticmethod
    def backward(ctx: Saved, outer: Tensor) -> tuple[Tensor | None, ...]:
        def scaled(grad: Tensor) -> Tensor:
            out = torch.empty_like(grad, dtype=ctx.dtype)
            # No second float32 copy.
            for source, target in zip(grad.split(16 * CHUNK), out.split(16 * CHUNK)):
                target.copy_(source.float() * (outer / GRADIENT_SCALE))
            return out

        return *(None if grad is None else scaled(grad) for grad in ctx.saved_tensors), None, None


class DeferredTensor(Tensor):
    """Computes its value at the first op that needs it.

    Libraries that merely cast or copy outputs do not count.
    """

    value: Callable[[], Tensor]

    def __new__(
        cls,
        compute: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        tensor = tensor_without_memory(cls, shape, dtype, device)
        tensor.value = cache(compute)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        kwargs = kwargs or {}
        if (
            op.overloadpacket.__name__ in ("_to_copy", "clone", "detach", "alias")
            and kwargs.get("device", args[0].device) == args[0].device
        ):
            source, compute = args[0], args[0].value
            dtype = kwargs.get("dtype") or source.dtype
            return cls(lambda: op(compute(), **kwargs), source.shape, dtype, source.device)
        return op(
            *map(_computed, args), **{name: _computed(value) for name, value in kwargs.items()}
        )

    # These read memory without going through an op.

    def tolist(self) -> list[object]:
        return self.value().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.value().numpy(force=force)

    def data_ptr(self) -> int:
        return self.value().data_ptr()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.value().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.value())


def _computed(argument: object) -> object:
    if isinstance(argument, list):
        return list(map(_computed, argument))
    return argument.value() if isinstance(argument, DeferredTensor) else argument


class DeferredLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Saved, hidden: Tensor, weight: Tensor) -> Tensor:
        # A copy, because the logits may be read after the optimiser has stepped.
        ctx.hidden, ctx.weight = states, snapshot = hidden.detach(), weight.detach().clone()
        ctx.set_materialize_grads(False)

        def compute() -> Tensor:
            with torch.autocast(states.device.type, enabled=False):
                return F.linear(states, snapshot)

        return DeferredTensor(
            compute, (*hidden.shape[:-1], len(weight)), hidden.dtype, hidden.device
        )

    @staticmethod
    def backward(ctx: Saved, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if grad is None:
            return None, None
        weight_grad = (
            grad.flatten(0, -2).T @ ctx.hidden.flatten(0, -2) if ctx.needs_input_grad[1] else None
        )
        return grad @ ctx.weight, weight_grad


def chunked_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, ignore_index: int, count: Tensor | int | None
) -> tuple[Tensor, Tensor]:
    """The mean loss, or the sum over `count` if it is given, and the logits."""
    device = weight.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    hidden, weight, targets = (
        hidden.to(weight.device, dtype),
        weight.to(dtype),
        targets.to(weight.device),
    )
    asked = targets != ignore_index
    if (outside := targets[asked & ((targets < 0) | (targets >= len(weight)))]).numel():
        raise ValueError(
            f"label {int(outside[0])} is outside the vocabulary of {len(weight)} tokens"
        )
    with torch.autocast(device, enabled=False):
        total = SummedCrossEntropy.apply(
            hidden[asked], weight, targets[asked], torch.is_grad_enabled()
        )
    count = asked.sum() if count is None else torch.as_tensor(count, device=total.device)
    return total / count, DeferredLogits.apply(hidden, weight)
