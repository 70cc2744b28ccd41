"""How other quantisers lay out a packed matrix, and the way to our kernels' layout and back."""

from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.weights import pack_levels, unpack_levels

# The rows that an AWQ word holds, from its lowest bits on; and where each row lies in the word.
AWQ_ROWS, AWQ_PLACES = [0, 2, 4, 6, 1, 3, 5, 7], [0, 4, 1, 5, 2, 6, 3, 7]
# So many rows are repacked at a time.
REPACK_ROWS = 256
StoredTensors = dict[str, Tensor]


class Unified(NamedTuple):
    words: Tensor  # [rows, words], as `Matrix` has them
    scales: Tensor  # [rows, groups]
    zeros: Tensor  # [rows, groups], the level that stands for zero
    order: Tensor | None = None  # the inputs that the columns take, if those are sorted by group


class PackedLayout(StrEnum):
    SYMMETRIC = "symmetric"  # of compressed-tensors; our kernels read it as it lies
    ASYMMETRIC = "asymmetric"
    AWQ = "awq"
    GPTQ = "gptq"  # with 1 subtracted from each zero point
    GPTQ_V2 = "gptq_v2"

    @property
    def is_transposed(self) -> bool:
        return self not in (PackedLayout.SYMMETRIC, PackedLayout.ASYMMETRIC)

    def shapes(self, rows: int, columns: int, bits: int, groups: int) -> dict[str, tuple[int, ...]]:
        row_words, column_words = rows * bits // 32, columns * bits // 32
        if not self.is_transposed:
            zeros = {"weight_zero_point": (row_words, groups)} if self == self.ASYMMETRIC else {}
            matrices = {"weight_packed": (rows, column_words), "weight_scale": (rows, groups)}
            return {**matrices, "weight_shape": (2,), **zeros}
        common = {"qzeros": (groups, row_words), "scales": (groups, rows)}
        if self == self.AWQ:
            return {"qweight": (columns, row_words), **common}
        return {"qweight": (column_words, rows), **common, "g_idx": (columns,)}

    def unified(self, stored: StoredTensors, bits: int) -> Unified:
        if not self.is_transposed:
            zeros = unpack_levels(stored["weight_zero_point"].T, bits).T
            return Unified(stored["weight_packed"], stored["weight_scale"], zeros)
        scales = stored["scales"].T
        if self == self.AWQ:
            blocks = stored["qweight"].split(REPACK_ROWS // 8, 1)
            words = torch.cat([pack_levels(_awq_levels(block).T, bits) for block in blocks])
            return Unified(words, scales, _awq_levels(stored["qzeros"]).T)
        zeros = unpack_levels(stored["qzeros"] + self._zero_offset(bits), bits).T
        order = _order_of(stored["g_idx"], scales.shape[1])
        return Unified(_reordered(stored["qweight"].T, order, bits), scales, zeros, order)

    def stored(self, unified: Unified, bits: int) -> StoredTensors:
        words, scales, zeros, order = unified
        columns = words.shape[1] * 32 // bits
        if not self.is_transposed:
            return {
                "weight_packed": words,
                "weight_scale": scales,
                "weight_shape": torch.tensor([len(words), columns], device=words.device),
                "weight_zero_point": pack_levels(zeros.T, bits).T,
            }
        if self == self.AWQ:
            blocks = [
                _awq_words(unpack_levels(block, bits).T) for block in words.split(REPACK_ROWS)
            ]
            return {
                "qweight": torch.cat(blocks, 1),
                "qzeros": _awq_words(zeros.T),
                "scales": scales.T,
            }
        places = None if order is None else order.argsort()
        sorted_columns = torch.arange(columns, device=words.device) if places is None else places
        return {
            "qweight": _reordered(words, places, bits).T,
            "qzeros": pack_levels(zeros.T, bits) - self._zero_offset(bits),
            "scales": scales.T,
            "g_idx": (sorted_columns // (columns // scales.shape[1])).int(),
        }

    def _zero_offset(self, bits: int) -> int:
        """GPTQModel subtracts it from the whole word, so a zero of 0 borrows from the next."""
        return {4: 0x11111111, 8: 0x01010101}[bits] if self == self.GPTQ else 0


def _awq_levels(words: Tensor) -> Tensor:
    return unpack_levels(words, 4).unflatten(1, (-1, 8))[..., AWQ_PLACES].flatten(1)


def _awq_words(levels: Tensor) -> Tensor:
    return pack_levels(levels.unflatten(1, (-1, 8))[..., AWQ_ROWS].flatten(1), 4)


def _order_of(g_idx: Tensor, groups: int) -> Tensor | None:
    in_order, order = g_idx.sort(stable=True)
    wanted = torch.arange(len(g_idx), device=g_idx.device) // (len(g_idx) // groups)
    if not (in_order == wanted).all():
        raise ValueError(f"g_idx does not divide the columns into {groups} groups of one size")
    return None if (g_idx == wanted).all() else order


def _reordered(words: Tensor, order: Tensor | None, bits: int) -> Tensor:
    if order is None:
        return words
    blocks = words.split(REPACK_ROWS)
    return torch.cat([pack_levels(unpack_levels(block, bits)[:, order], bits) for block in blocks])
