"""Weights as the kernels see them: views of the modules' own tensors, never copies."""

from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor

TILE_ELEMENTS = 2 << 20


class LowRank(NamedTuple):
    """What an adapter adds to a matrix: `scale * up @ down`."""

    down: Tensor  # [rank, columns]
    up: Tensor  # [rows, rank], with any strides
    scale: float


class Matrix(NamedTuple):
    """A linear map [rows, columns], in floating point or packed as compressed-tensors packs it.

    Packed `data` is int32. Each word holds `32 / bits` consecutive columns, lowest bits first,
    offset by `2 ** (bits - 1)`. Each `group` of columns in a row shares one of `scales`.
    With `has_zeros`, each row of `scales` goes on with its groups' own offsets.
    """

    data: Tensor
    scales: Tensor | None = None
    bits: int = 0
    bias: Tensor | None = None  # only in floating point
    adapters: tuple[LowRank, ...] = ()
    has_zeros: bool = False
    order: Tensor | None = None  # the input that each column takes, unless that is its own

    @property
    def rows(self) -> int:
        return self.data.shape[0]

    @property
    def columns(self) -> int:
        return self.data.shape[1] * (32 // self.bits if self.bits else 1)

    @property
    def group(self) -> int:
        return self.columns // self.groups if self.groups else 0

    @property
    def groups(self) -> int:
        return 0 if self.scales is None else self.scales.shape[1] // (1 + self.has_zeros)

    @property
    def is_bare(self) -> bool:
        return self.bias is None and self.order is None and not self.adapters

    @property
    def format(self) -> tuple[object, ...]:
        """Matrices of one format can share a kernel launch."""
        return (
            self.data.dtype,
            self.columns,
            self.bits,
            self.group,
            self.has_zeros,
            None if self.scales is None else self.scales.dtype,
        )

    @property
    def kind(self) -> tuple[object, ...]:
        """Matrices of one kind take the same kernels."""
        return (
            *self.format,
            self.bias is None,
            self.order is None,
            *(adapter.up.dtype for adapter in self.adapters),
        )

    @property
    def identity(self) -> tuple[object, ...]:
        """All that a recorded product with it takes for granted."""
        tensors = (
            self.data,
            self.scales,
            self.bias,
            self.order,
            *(t for a in self.adapters for t in a[:2]),
        )
        places = ((t.data_ptr(), t.shape) for t in tensors if t is not None)
        return *self.kind, *places, *(adapter.scale for adapter in self.adapters)

    def adapted(self, adapter: LowRank, parameter: str) -> "Matrix":
        return self._replace(adapters=(*self.adapters, adapter))

    @property
    def addresses(self) -> tuple[int, int]:
        return self.data.data_ptr(), 0 if self.scales is None else self.scales.data_ptr()

    def tiles(self, dtype: torch.dtype) -> list["Matrix"]:
        """Blocks of rows to convert to `dtype` one at a time, so that no whole copy ever exists."""
        if self.data.dtype == dtype:
            return [self]
        step = max(TILE_ELEMENTS // self.columns, 16)
        blocks = [slice(top, top + step) for top in range(0, self.rows, step)]
        return [
            Matrix(
                self.data[b],
                _part(self.scales, b),
                self.bits,
                _part(self.bias, b),
                (),
                self.has_zeros,
            )
            for b in blocks
        ]

    def zeros(self) -> Tensor:
        """The level that stands for zero in each group."""
        assert self.scales is not None
        if self.has_zeros:
            return self.scales[:, self.groups :].to(torch.uint8)
        return torch.full_like(self.scales, 1 << self.bits - 1, dtype=torch.uint8)

    def dense(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.data.to(dtype)
        levels = unpack_levels(self.data, self.bits).view(self.rows, -1, self.group).float()
        levels -= self.zeros()[..., None]
        return levels.mul_(self.scales[:, : self.groups, None]).flatten(1).to(dtype)

    def check(self, x: Tensor) -> None:
        """Kernels index raw memory, so a matrix that does not fit `x` must stop here."""
        tensors = [self.data] if self.scales is None else [self.data, self.scales]
        fits = all(
            t.ndim == 2 and t.is_contiguous() and t.device == x.device and len(t) == self.rows
            for t in tensors
        )
        if self.scales is None:
            fits = fits and self.data.is_floating_point() and not self.bits
        else:
            fits = (
                fits
                and self.data.dtype == torch.int32
                and self.group * self.scales.shape[1] == self.columns * (1 + self.has_zeros)
            )
            fits = fits and is_supported_packing(self.bits, self.group, self.columns)
        for down, up, _ in self.adapters:
            fits = fits and (down.shape[1], *up.shape) == (self.columns, self.rows, len(down))
            fits = fits and down.is_contiguous() and down.device == up.device == x.device
        if not fits or self.columns != x.shape[-1]:
            raise ValueError(
                f"a {self.data.dtype} weight of shape {tuple(self.data.shape)} "
                f"and strides {self.data.stride()} on "
                f"{self.data.device} does not fit an input of shape {tuple(x.shape)} on {x.device}"
            )


def unpack_levels(words: Tensor, bits: int) -> Tensor:
    """[rows, words] as [rows, levels] of uint8, lowest bits first."""
    levels = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return levels if bits == 8 else torch.stack([levels & 15, levels >> 4], -1).flatten(1)


def pack_levels(levels: Tensor, bits: int) -> Tensor:
    levels = levels if bits == 8 else levels[:, ::2] | levels[:, 1::2] << 4
    return levels.flatten().contiguous().view(torch.int32).view(len(levels), -1)


def _part(tensor: Tensor | None, rows: slice) -> Tensor | None:
    return None if tensor is None else tensor[rows]


def is_supported_packing(bits: int, group: int, columns: int) -> bool:
    whole_groups = group == columns or (
        group >= 16 and group.bit_count() == 1 and columns % group == 0
    )
    return bits in (4, 8) and whole_groups and columns * bits % 32 == 0


class NormWeights(NamedTuple):
    weight: Tensor
    eps: float


class OwedNorm(NamedTuple):
    """An `add_norm` or `norm_add` that the next product is to compute on its way."""

    total: Tensor
    delta: Tensor | None
    new_total: Tensor  # not in place, because each of a launch's programs reads `total`
    out: Tensor
    norm: NormWeights
    is_pre_norm: bool


class Pairing(StrEnum):
    """Which two channels of a head RoPE turns together."""

    HALVES = "halves"  # i and i + size / 2
    ADJACENT = "adjacent"  # 2i and 2i + 1


class Rotation(NamedTuple):
    """What happens to each head of Q and K before attention: a norm, RoPE, both or neither."""

    angles: Tensor  # [tokens, cos/sin, size / 2] in float32
    pairing: Pairing | None
    norms: tuple[NormWeights, NormWeights] | None = None  # Q's and K's


class Destination(NamedTuple):
    """Buffers of [slots, heads, size], and the slot to which each token's key and value go."""

    keys: Tensor
    values: Tensor
    slots: Tensor
