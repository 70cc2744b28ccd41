"""Turns a padded batch into pieces: stretches of real tokens that belong to one document."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from .documents import Documents, latest


class Piece(NamedTuple):
    row: int
    columns: Sequence[int]  # where its tokens stand in the padded row, counting cached columns
    past: int  # earlier tokens of the same document


def find_pieces(documents: Documents, cached: int) -> list[Piece]:
    pieces = []
    rows = zip(documents.is_real.tolist(), documents.ranks.tolist(), documents.firsts.tolist())
    for row, (is_real, ranks, firsts) in enumerate(rows):
        real = [column for column, flag in enumerate(is_real) if flag]
        for first, document in groupby(real, firsts.__getitem__):
            columns = list(document)
            pieces.append(Piece(row, [cached + i for i in columns], ranks[columns[0]] - first))
    return pieces


def in_chunks(pieces: list[Piece], size: int) -> Iterator[list[Piece]]:
    """The same tokens in order, at most `size` at a time."""
    chunk: list[Piece] = []
    room = size
    for piece in pieces:
        start = 0
        while start < len(piece.columns):
            columns = piece.columns[start : start + room]
            chunk.append(Piece(piece.row, columns, piece.past + start))
            start += len(columns)
            room -= len(columns)
            if room == 0:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk


def token_count(pieces: list[Piece]) -> int:
    return sum(len(piece.columns) for piece in pieces)


class Padding:
    """Moves between [rows, columns, ...] and the real tokens on one axis.

    Unpacking fills the padding as `fill_padding` does.
    """

    def __init__(self, is_real: Tensor) -> None:
        self.shape = is_real.shape
        self.real = None if is_real.all() else is_real.flatten().nonzero()[:, 0]
        self.sources = is_real.flatten().cumsum(0).view_as(is_real) - 1
        if self.real is not None:
            self.sources[latest(is_real) < 0] = -1

    def pack(self, x: Tensor) -> Tensor:
        x = x.flatten(0, 1)
        return x if self.real is None else x[self.real.to(x.device)]

    def unpack(self, x: Tensor) -> Tensor:
        return x.unflatten(0, self.shape) if self.real is None else spread(x, self.sources)

    def select(self, columns: slice | Tensor) -> tuple[Tensor, Tensor]:
        """The tokens that these columns need, and the index that lays their outputs out."""
        columns = columns.cpu() if isinstance(columns, Tensor) else columns
        tokens, index = torch.unique(self.sources[:, columns], return_inverse=True)
        return (tokens[1:], index - 1) if len(tokens) and tokens[0] < 0 else (tokens, index)


def spread(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, with zeros where the index is -1."""
    if not len(x):
        return x.new_zeros(*index.shape, *x.shape[1:])
    index = index.to(x.device)
    return x[index].masked_fill_((index < 0).view(*index.shape, *[1] * (x.ndim - 1)), 0)
