"""The promise of exactness, as tests on logits and hidden states."""

from torch import Tensor

FLOAT32_LOGITS = 2e-4  # for logits of size 1
FLOAT32_STATES = 2e-5  # relative; it only locates a fault that the logits have shown
RATIO = 1.25


def figures(logits: Tensor, reference: Tensor) -> dict[str, float]:
    error = logits - reference
    wanted, got = reference.double().log_softmax(-1), logits.double().log_softmax(-1)
    return {
        "rms_error": error.square().mean().sqrt().item(),
        "max_error": error.abs().max().item(),
        "kl": (wanted.exp() * (wanted - got)).sum(-1).mean().item(),
        "agreement": (logits.argmax(-1) == reference.argmax(-1)).float().mean().item(),
    }


def equals_to_rounding(logits: Tensor, reference: Tensor) -> bool:
    """This implies the same greedy tokens, but for those that tie to rounding."""
    size = reference.square().mean(-1, keepdim=True).sqrt().clamp(min=1)
    return bool(((logits - reference).abs() <= FLOAT32_LOGITS * size).all())


def first_difference(states: Tensor, reference: Tensor) -> tuple[int, int] | None:
    """The first float32 state that differs, and the first position at which it does."""
    for index, (got, wanted) in enumerate(zip(states, reference)):
        differs = ~((got - wanted).norm(dim=-1) <= FLOAT32_STATES * wanted.norm(dim=-1))
        if differs.any():
            return index, int(differs.nonzero()[0])
    return None


def is_as_precise(ours: Tensor, stock: Tensor, reference: Tensor) -> bool:
    """Whether our RMS error is at most `RATIO` times stock's."""
    own, allowed = ((values.double() - reference).norm() for values in (ours, stock))
    return bool(own.isfinite() and own <= RATIO * allowed)
