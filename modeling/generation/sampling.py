"""Chooses tokens as stock does.

On a CPU, its sort and its draws over the vocabulary take milliseconds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, TopPLogitsWarper

from ..ops.plain import CAPTURE_LOCK


class Nucleus(NamedTuple):
    """The scores that top-p keeps of one row, with all of those that equal the lowest."""

    scores: Tensor
    tie: float | None  # that lowest score, if stock would keep only some of its equals


def nucleus(warper: TopPLogitsWarper, row: Tensor) -> Nucleus:
    """Finds the cut from the sorted values alone, which NumPy sorts ten times faster than torch."""
    ascending = np.sort(row.numpy())
    shares = torch.from_numpy(ascending).softmax(-1).cumsum(-1).numpy()
    removed = int(shares.searchsorted(np.float32(1 - warper.top_p), "right"))
    removed = max(min(removed, len(row) - warper.min_tokens_to_keep), 0)
    lowest = ascending[removed]
    kept = torch.threshold(row, float(np.nextafter(lowest, np.float32("-inf"))), -torch.inf)
    return Nucleus(kept, float(lowest) if removed and ascending[removed - 1] == lowest else None)


def _has_shortcut(processor: LogitsProcessor, scores: Tensor) -> bool:
    return (
        type(processor) is TopPLogitsWarper
        and processor.filter_value == -torch.inf
        and scores.is_cpu
    )


def _top_p(warper: TopPLogitsWarper, scores: Tensor) -> Tensor:
    """Only stock's own sort can tell which of the tied tokens it keeps."""
    rows = [(row, nucleus(warper, row)) for row in scores]
    return torch.stack(
        [kept.scores if kept.tie is None else warper(None, row[None])[0] for row, kept in rows]
    )


def _exponential_draws(like: Tensor) -> Tensor:
    """The very draws that `multinomial` races, with the logarithm vectorised."""
    return torch.rand(like.shape, dtype=torch.float64, device="cpu").neg_().log1p_().float().neg_()


def _race(scores: Tensor, draws: Tensor) -> Tensor:
    probabilities = scores.softmax(-1)
    if np.isnan(probabilities.numpy()[..., 0]).any():
        raise RuntimeError("cannot sample: the scores hold NaN, or every token is ruled out")
    return torch.as_tensor(probabilities.div_(draws).numpy().argmax(-1), device="cpu")


def _sample_top_p(warper: TopPLogitsWarper, scores: Tensor) -> Tensor:
    """Which of the tied tokens stay matters only if one of them wins the race."""
    tokens = []
    for row, draws in zip(scores, _exponential_draws(scores)):
        kept = nucleus(warper, row)
        token = _race(kept.scores, draws)
        is_tied = row[token].item() == kept.tie
        tokens.append(_race(warper(None, row[None])[0], draws) if is_tied else token)
    return torch.stack(tokens)


class Chooser(NamedTuple):
    processors: Sequence[LogitsProcessor]
    do_sample: bool
    keeps_scores: bool

    def __call__(self, input_ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor | None]:
        """Each row's next token, from float32 logits; and the processed scores, if kept."""
        for index, processor in enumerate(self.processors, 1):
            if not _has_shortcut(processor, scores):
                scores = processor(input_ids, scores)
            elif index == len(self.processors) and self.do_sample and not self.keeps_scores:
                return _sample_top_p(processor, scores), None
            else:
                scores = _top_p(processor, scores)
        return self._choose(scores), scores if self.keeps_scores else None

    def _choose(self, scores: Tensor) -> Tensor:
        if not self.do_sample:
            return (
                torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)
            )
        if scores.is_cpu:
            return _race(scores, _exponential_draws(scores))
        with CAPTURE_LOCK:
            return torch.multinomial(scores.softmax(-1), 1)[:, 0]
