"""Takes a rough head's best tokens, and scores them again with the exact head."""

import numpy as np
import torch
from numba import float32
from torch import Tensor

from ..shapes import expect
from ..weights import Matrix
from .launch import Kernel, Pointer
from .simd import at, load


@Kernel
def rescore_best(begin: int, end: int, arguments: Pointer) -> None:
    rough, rows, head, hidden, columns, count, ids, scores = arguments[0]
    for place in range(count):
        ids[place], scores[place] = place, -np.inf
    for row in range(rows):
        score, place = load(rough, row), count - 1
        if score > scores[place]:  # rare, once the list has filled
            while place and score > scores[place - 1]:
                ids[place], scores[place] = ids[place - 1], scores[place - 1]
                place -= 1
            ids[place], scores[place] = row, score
    for place in range(count):
        weights, total = at(head, ids[place] * columns), float32(0)
        for column in range(columns):
            total += load(weights, column) * load(hidden, column)
        scores[place] = total


def shortlist(rough: Tensor, head: Matrix, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` ids that `rough` [1, rows] scores highest, and the head's scores for them."""
    head.check(hidden)
    expect(rough, (1, head.rows), rough)
    count = min(count, head.rows)
    ids = torch.empty(count, dtype=torch.int64, device="cpu")
    scores = torch.empty(1, count, dtype=torch.float32, device="cpu")
    rescore_best.bind(1, 1, rough, head.rows, head.data, hidden, head.columns, count, ids, scores)()
    return ids, scores
