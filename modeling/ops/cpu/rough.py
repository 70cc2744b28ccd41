"""A rough copy of a model's matrices, for drafts only, and the integer kernels that read it.

Rows lie in panels, one row in each vector lane. For every group of 32 columns a panel has its
levels, four columns to a word and several words to a byte, and then a bfloat16 scale for each row.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import float32, int32, types
from numba.core import cgutils
from torch import Tensor

from ..shapes import check_rows, expect
from ..weights import Matrix
from .launch import BFLOAT16, Constant, Kernel, Pointer, helper
from .matmul import COLUMN, DATA, ROW_BLOCK, count_tickets, locate, run_length
from .ops import CpuOps
from .simd import (
    F32,
    FLOATS,
    HAS_AVX2,
    HAS_VNNI,
    I8,
    I16,
    I32,
    I64,
    IS_ZEN_5,
    LANES,
    WORDS,
    Builder,
    Kinds,
    at,
    larger,
    load,
    next_ticket,
    pointer_to,
    primitive,
    scratch,
    store,
)

PANEL, GROUP = LANES, 32
# So many panels are read side by side, and each is fetched so far ahead.
STREAMS, PREFETCH_WORDS = (1, 2048) if IS_ZEN_5 else (4, 12 * PANEL)
TILE_ROWS = PANEL * STREAMS
# For each group of an input: eight words of bytes, its scale, and what the levels' offset adds.
INPUT_WORDS = 10
SCALE_WORDS = PANEL // 2
BYTES, SHORTS = ir.VectorType(I8, 4 * PANEL), ir.VectorType(I16, 2 * PANEL)


def _byte_dots(b: Builder, pairs: list[tuple[ir.Value, ir.Value]]) -> ir.Value:
    """In each lane, the sum of the products of unsigned levels with signed inputs."""
    if HAS_VNNI:
        total = WORDS(None)
        for pair in pairs:
            total = b.intrinsic(f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, total, *pair)
        return total
    total = SHORTS(None)  # 16 products of at most 15 by 127 cannot overflow it
    for pair in pairs:
        levels, inputs = (b.bitcast(words, BYTES) for words in pair)
        if HAS_AVX2:
            name = "llvm.x86.avx2.pmadd.ub.sw" if LANES == 8 else "llvm.x86.avx512.pmaddubs.w.512"
            dots = b.intrinsic(name, SHORTS, levels, inputs)
        else:
            wide = ir.VectorType(I16, 4 * LANES)
            products = b.mul(b.zext(levels, wide), b.sext(inputs, wide))
            dots = b.add(*(b.pick(products, range(i, 4 * LANES, 2)) for i in range(2)))
        total = b.add(total, dots)
    return b.short_dots([(total, SHORTS(1))])


@primitive(lambda *_: types.void)
def rough_tile(b: Builder, kinds: Kinds, _: ir.Value, *values: ir.Value) -> None:
    """The products of one input with STREAMS panels that lie `apart` words from each other."""
    data, apart, groups, inputs, out, out_apart = values
    bits = kinds[0].literal_value
    fields, level_words = 8 // bits, PANEL * bits
    block_words = level_words + SCALE_WORDS
    mask = WORDS(((1 << bits) - 1) * 0x01010101)
    sums = [cgutils.alloca_once_value(b.ir, FLOATS(None)) for _ in range(STREAMS)]
    with cgutils.for_range(b.ir, groups) as loop:
        group = b.at(inputs, b.mul(loop.index, I64(INPUT_WORDS)))
        words = [b.splat(b.load(b.at(group, i)), PANEL) for i in range(INPUT_WORDS)]
        input_scale, offset = (b.bitcast(word, FLOATS) for word in words[8:])
        for stream, total in enumerate(sums):
            start = b.add(b.mul(apart, I64(stream)), b.mul(loop.index, I64(block_words)))
            block = b.at(data, start)
            for line in range(0, block_words, 16):
                b.prefetch(b.at(block, PREFETCH_WORDS + line), read_once=True)
            stored = [b.read(b.at(block, PANEL * i), PANEL) for i in range(bits)]
            levels = [
                b.and_(b.lshr(s, WORDS(bits * f)), mask) for s in stored for f in range(fields)
            ]
            dots = b.sitofp(_byte_dots(b, list(zip(levels, words))), FLOATS)
            scales = b.read(b.bitcast(b.at(block, level_words), I16.as_pointer()), PANEL)
            product = b.fadd(b.fmul(dots, input_scale), offset)
            b.store(b.fadd(b.fmul(product, b.widen(scales, BFLOAT16)), b.load(total)), total)
    for stream, total in enumerate(sums):
        b.write(b.at(out, b.mul(out_apart, I64(stream))), b.load(total))


@primitive(lambda *_: types.UniTuple(types.float32, 2))
def round_group(b: Builder, kinds: Kinds, x: ir.Value, out: ir.Value) -> ir.Value:
    """Write a group's inputs as signed bytes. Returns their scale and their sum."""
    values = b.widen(b.read(x, GROUP), kinds[0].dtype)
    floats, ints = values.type, ir.VectorType(I32, GROUP)
    # The bits of numbers without a sign are in the same order as the numbers.
    sizes = b.and_(b.bitcast(values, ints), ints(0x7FFFFFFF))
    peak = b.bitcast(b.intrinsic("llvm.vector.reduce.smax.v32i32", I32, sizes), F32)
    scale = b.fadd(b.fmul(peak, F32(1 / 127)), F32(1e-30))
    scaled = b.fmul(values, b.splat(b.fdiv(F32(1), scale), GROUP))
    levels = b.fptosi(b.intrinsic("llvm.rint.v32f32", floats, scaled), ints)
    b.write(out, b.trunc(levels, ir.VectorType(I8, GROUP)))
    total = b.sitofp(b.intrinsic("llvm.vector.reduce.add.v32i32", I32, levels), F32)
    return cgutils.pack_array(b.ir, [scale, total])


@helper
def _middle(bits: int) -> float:
    """The level that stands for zero. With only four, they lie evenly on both sides of it."""
    return float32(8 if bits == 4 else 1.5)


@Kernel
def narrow(begin: int, end: int, arguments: Pointer) -> None:
    """Round each group of an input to bytes. The two outputs are the same memory."""
    x, words, floats, bits = arguments[0]
    for group in range(begin, end):
        start = group * INPUT_WORDS
        scale, total = round_group(at(x, group * GROUP), at(words, start))
        floats[start + 8], floats[start + 9] = scale, -_middle(bits) * total * scale


@Kernel
def rough_product(begin: int, end: int, arguments: Pointer) -> None:
    counter, workers, jobs, job_count, step, inputs, groups, out, bits = arguments[0]
    tickets, sums = count_tickets(jobs, job_count, step), scratch(ROW_BLOCK)
    panel_words = groups * (PANEL * bits + SCALE_WORDS)
    for _ in range(begin, end):
        while True:
            ticket = next_ticket(counter, tickets, workers)
            if ticket >= tickets:
                break
            job, top, height = locate(jobs, ticket, step)
            block = at(pointer_to(inputs, job[DATA]), top // PANEL * panel_words)
            apart = -(-height // TILE_ROWS)
            for i in range(apart):
                panel, tile = at(block, i * panel_words), at(sums, i * PANEL)
                rough_tile(bits, panel, apart * panel_words, groups, inputs, tile, apart * PANEL)
            for row in range(height):
                store(out, job[COLUMN] + top + row, sums[row])


@helper
def _fit(weights: Pointer, inverse: float, bits: int, levels: Pointer) -> tuple[float, float]:
    """Round to `levels`. Returns their best scale, and the squared size that they then explain."""
    along, norm, top = float32(0), float32(1e-30), float32((1 << bits) - 1)
    for i in range(GROUP):
        level = np.rint(weights[i] * inverse + _middle(bits))
        levels[i] = -larger(-larger(level, float32(0)), -top)
        along += weights[i] * (levels[i] - _middle(bits))
        norm += (levels[i] - _middle(bits)) * (levels[i] - _middle(bits))
    return along / norm, along * along / norm


@Kernel
def roughen(begin: int, end: int, arguments: Pointer) -> None:
    """Write these panels of `matrix - centre`. The two outputs are the same memory."""
    matrix, rows, groups, centre, words, halves, bits = arguments[0]
    weights, levels, fields = scratch(GROUP), scratch(GROUP), 8 // bits
    for row in range(begin * PANEL, min(end * PANEL, rows)):
        for group in range(groups):
            high, low = float32(1e-20), float32(0)
            for i in range(GROUP):
                column = group * GROUP + i
                weights[i] = load(matrix, row * groups * GROUP + column) - centre[column]
                high, low = larger(high, weights[i]), larger(low, -weights[i])
            # The largest weight goes to about the lowest level, which reaches furthest.
            unit = -_middle(bits) / (high if high > low else -low)
            best, most = unit, float32(0)
            for stretch in (float32(0.88), float32(0.94), float32(1), float32(1.06)):
                inverse = unit * (stretch if bits == 4 else stretch + float32(0.4))
                _, explained = _fit(weights, inverse, bits, levels)
                if explained > most:
                    best, most = inverse, explained
            scale, _ = _fit(weights, best, bits, levels)

            block = (row // PANEL * groups + group) * (PANEL * bits + SCALE_WORDS)
            store(halves, 2 * (block + PANEL * bits) + row % PANEL, scale)
            for vector in range(bits):
                word = 0
                for field in range(fields):
                    for i in range(4):
                        level = int32(levels[(vector * fields + field) * 4 + i])
                        word |= (level & (1 << bits) - 1) << 8 * i + bits * field
                words[block + vector * PANEL + row % PANEL] = word


class RoughMatrix(NamedTuple):
    words: Tensor  # [panels, groups, words]
    rows: int
    columns: int
    bits: int

    def fill(self, matrix: Tensor, centre: Tensor | None = None) -> None:
        """With `centre`, all products are off by one amount, which no choice of token notices."""
        expect(matrix, (self.rows, self.columns), matrix)
        if centre is None:
            centre = torch.zeros(self.columns, dtype=torch.float32, device="cpu")
        panels, groups, _ = self.words.shape
        outputs = self.words, self.words.view(torch.bfloat16)
        roughen.bind(panels, 4, matrix, self.rows, groups, centre, *outputs, Constant(self.bits))()


def blank_copies(sizes: Sequence[tuple[int, int, int]]) -> list[RoughMatrix]:
    """One for each (rows, columns, bits), in one block: for that NumPy asks for huge pages."""
    shapes = [
        (-(-rows // TILE_ROWS) * STREAMS, columns // GROUP, PANEL * bits + SCALE_WORDS)
        for rows, columns, bits in sizes
    ]
    counts = list(map(prod, shapes))
    parts = torch.from_numpy(np.zeros(sum(counts), np.int32)).split(counts)
    return [RoughMatrix(part.view(shape), *size) for part, shape, size in zip(parts, shapes, sizes)]


class RoughOps(CpuOps):
    """For one token. A matrix is replaced by its rough copy, which is found by its address."""

    def __init__(self, copies: dict[int, RoughMatrix], recording: bool = False) -> None:
        super().__init__(recording)
        self.copies = copies

    def recording_twin(self) -> "RoughOps":
        return RoughOps(self.copies, recording=True)

    def products(
        self, x: Tensor, matrices: Sequence[Matrix], dtype: torch.dtype | None = None
    ) -> Tensor:
        copies = [self.copies[matrix.addresses[0]] for matrix in matrices]
        return self.product(x, copies, dtype or x.dtype)

    def product(self, x: Tensor, copies: Sequence[RoughMatrix], dtype: torch.dtype) -> Tensor:
        check_rows(x)
        bits, groups = Constant(copies[0].bits), x.shape[1] // GROUP
        if any((1, copy.columns, copy.bits) != (*x.shape, bits) for copy in copies):
            raise ValueError(f"the rough copy does not fit an input of shape {tuple(x.shape)}")
        inputs = self.empty(groups * INPUT_WORDS, dtype=torch.int32)
        self.launch(narrow, groups, groups, x, inputs, inputs.view(torch.float32), bits)

        columns, jobs = [0, *accumulate(copy.rows for copy in copies)], list[int]()
        for copy, column in zip(copies, columns):
            jobs += copy.words.data_ptr(), 0, copy.rows, 0, 1, column
        out, workers = self.empty(1, columns[-1], dtype=dtype), torch.get_num_threads()
        step = run_length(copies[0].rows, workers, TILE_ROWS)
        self.launch(
            rough_product, workers, 1, self.counter, workers, self.recorder.constant(jobs),
            len(copies), step, inputs, groups, out, bits,
        )  # fmt: skip
        return out
