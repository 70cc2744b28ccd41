"""Token choice with stock's results. On a CPU, stock's sort and random draws over the vocabulary take milliseconds."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from .cuda_graph import CAPTURE_LOCK


def process(processors: Any, input_ids: Tensor, scores: Tensor) -> Tensor:
    for processor in processors:
        is_slow = type(processor) is TopPLogitsWarper and scores.device.type == "cpu"
        scores = top_p(processor, scores) if is_slow else processor(input_ids, scores)
    return scores


def top_p(warper: Any, scores: Tensor) -> Tensor:
    """Finds the cut from the sorted values alone, which NumPy sorts some forty times faster than with indices."""
    values = scores.numpy()
    ascending = np.sort(values)
    below = (torch.from_numpy(ascending).softmax(-1).cumsum(-1) <= 1 - warper.top_p).numpy().sum(-1)
    kept = values.copy()
    for row, ordered, count in zip(kept, ascending, below):
        count = max(min(count, len(row) - warper.min_tokens_to_keep), 0)
        cut = ordered[count]
        ties = np.flatnonzero(row == cut)[
            : count - ordered.searchsorted(cut)
        ]  # among equals, stock's choice is arbitrary
        np.putmask(row, row < cut, warper.filter_value)
        row[ties] = warper.filter_value
    return torch.from_numpy(kept)


def choose(scores: Tensor, do_sample: bool) -> Tensor:
    if not do_sample:
        return scores.argmax(-1)
    probabilities = scores.softmax(-1)
    if scores.device.type != "cpu":
        with CAPTURE_LOCK:
            return torch.multinomial(probabilities, 1)[:, 0]
    if probabilities.sum().isnan():
        raise RuntimeError("cannot sample: the scores hold NaN, or every token is ruled out")
    # `multinomial` races exponential draws. These are the same draws, with the logarithm vectorised.
    waits = torch.rand(scores.shape, dtype=torch.float64, device="cpu").neg_().log1p_().neg_().float()
    return (probabilities / waits).argmax(-1)
