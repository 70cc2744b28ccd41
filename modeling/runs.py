"""Turns a padded batch into runs: stretches of real tokens that belong to one document."""

from collections.abc import Container, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Run(NamedTuple):
    row: int
    columns: Sequence[int]  # where its tokens stand in the padded row, counting cached columns
    positions: Sequence[int]
    past: int  # earlier tokens of the same document


class History(NamedTuple):
    """What a cache holds of one row."""

    tokens: int = 0
    next_position: int = 0


def find_runs(
    mask: Tensor | None,
    position_ids: Tensor | None,
    width: int,
    cached_columns: int,
    history: list[History],
    document_starts: Container[int] = (),
) -> list[Run]:
    """`mask` covers the new columns only. A document starts wherever the position fails to increase."""
    runs = []
    masks = None if mask is None else mask.tolist()
    given = None if position_ids is None else position_ids.expand(len(history), width).tolist()
    for row, (held, next_position) in enumerate(history):
        real = range(width) if masks is None else [i for i, flag in enumerate(masks[row]) if flag]
        positions = range(next_position, next_position + len(real)) if given is None else [given[row][i] for i in real]
        starts = [
            i
            for i in range(len(real))
            if i == 0 or positions[i] <= positions[i - 1] or row * width + real[i] in document_starts
        ]
        for start, end in pairwise([*starts, len(real)]):
            # A token at position p has at most p tokens before it in its document.
            past = min(held, max(positions[0], 0)) if start == 0 else 0
            runs.append(Run(row, [cached_columns + i for i in real[start:end]], positions[start:end], past))
    return runs


def in_chunks(runs: list[Run], size: int) -> Iterator[list[Run]]:
    """The same tokens in order, at most `size` at a time."""
    chunk: list[Run] = []
    room = size
    for run in runs:
        start = 0
        while start < len(run.columns):
            part = slice(start, start + room)
            chunk.append(Run(run.row, run.columns[part], run.positions[part], run.past + start))
            start, room = part.stop, room - len(chunk[-1].columns)
            if room == 0:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk


def token_count(runs: list[Run]) -> int:
    return sum(len(run.columns) for run in runs)


class Padding:
    """Moves between [rows, width, ...] and the real tokens on one axis.

    A padding column takes the output of the last real token before it, so that the last column predicts the next
    token wherever the padding is. Columns before the first real token get zeros.
    """

    def __init__(self, mask: Tensor | None, rows: int, width: int) -> None:
        self.shape = rows, width
        self.real = self.source = None
        if mask is not None:
            self.real = mask.flatten().nonzero()[:, 0]
            counts = mask.cumsum(1)
            firsts = torch.tensor([0, *accumulate(counts[:, -1].tolist())][:-1], device=mask.device)
            self.source = torch.where(counts > 0, firsts[:, None] + counts - 1, -1)

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self.real is None else x.flatten(0, 1)[self.real.to(x.device)]

    def unpack(self, x: Tensor) -> Tensor:
        return x.unflatten(0, self.shape) if self.source is None else spread(x, self.source)

    def select(self, columns: slice | Tensor) -> tuple[Tensor, Tensor]:
        """The tokens that these columns need, and the index with which `spread` lays their outputs out."""
        rows, width = self.shape
        source = torch.arange(rows * width, device="cpu").view(rows, width) if self.source is None else self.source
        tokens, index = source[:, columns.cpu() if isinstance(columns, Tensor) else columns].unique(return_inverse=True)
        return (tokens[1:], index - 1) if len(tokens) and tokens[0] < 0 else (tokens, index)


def spread(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, with zeros where the index is -1."""
    if not len(x):
        return x.new_zeros(*index.shape, *x.shape[1:])
    index = index.to(x.device)
    return x[index].masked_fill_((index < 0).view(*index.shape, *[1] * (x.ndim - 1)), 0)
