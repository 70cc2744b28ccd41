"""What Numba lacks: 16-bit floats, pointer arithmetic and explicit vectors, written as portable
LLVM IR."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.typing import Signature
from numba.extending import intrinsic

from .launch import BFLOAT16, FLOAT16, Pointer, helper

FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(
    ","
)
if "+sse2" in FEATURES and not {"+avx2", "+fma", "+f16c"} <= set(FEATURES):
    raise ImportError("this x86 processor lacks AVX2")
LANES = 16 if "+avx512bw" in FEATURES else 8
HAS_BF16_DOT = "+avx512bf16" in FEATURES
HAS_VNNI = "+avxvnni" in FEATURES or {"+avx512vnni", "+avx512vl"} <= set(FEATURES)
HAS_AVX2 = "+avx2" in FEATURES
IS_AMD = "+sse4a" in FEATURES
IS_ZEN_4 = IS_AMD and HAS_BF16_DOT and "+avxvnni" not in FEATURES
IS_ZEN_5 = IS_AMD and HAS_BF16_DOT and not IS_ZEN_4
# Where a prefetch puts a line, as LLVM numbers it.
L1_ONLY, L2, EVERY_LEVEL = 0, 2, 3
I8, I16, I32, I64, F32 = (
    ir.IntType(8),
    ir.IntType(16),
    ir.IntType(32),
    ir.IntType(64),
    ir.FloatType(),
)
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


Kinds: TypeAlias = Sequence[types.Type]  # the Numba types of a primitive's arguments
Emitter: TypeAlias = Callable[..., ir.Value]


def primitive(result: Callable[..., types.Type]) -> Callable[[Emitter], Emitter]:
    """Make `emit(b, kinds, *values)` callable from kernels; `result` maps the argument types to the
    result's."""

    def decorate(emit: Emitter) -> Emitter:
        def typer(_: object, *kinds: types.Type) -> tuple[Signature, Emitter]:
            def generate(
                context: BaseContext, builder: ir.IRBuilder, _: Signature, packed: list[ir.Value]
            ) -> ir.Value:
                value = emit(Builder(builder), kinds, *cgutils.unpack_tuple(builder, packed[0]))
                return context.get_dummy_value() if value is None else value

            return result(*kinds)(types.StarArgTuple(kinds)), generate

        return intrinsic(prefer_literal=True)(typer)

    return decorate


class Builder:
    """llvmlite's IR builder, with the vector idioms that the kernels share."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.ir = builder

    def __getattr__(self, name: str) -> Callable[..., ir.Value]:
        return getattr(self.ir, name)

    def intrinsic(self, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [value.type for value in values])
        return self.call(cgutils.get_or_insert_function(self.module, signature, name), values)

    def at(self, pointer: ir.Value, offset: ir.Value) -> ir.Value:
        return self.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])

    def pick(self, first: ir.Value, lanes: Sequence[int], second: ir.Value = None) -> ir.Value:
        return self.shuffle_vector(
            first, first if second is None else second, ir.VectorType(I32, len(lanes))(list(lanes))
        )

    def splat(self, value: ir.Value, lanes: int = LANES) -> ir.Value:
        return self.pick(
            self.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0)), [0] * lanes
        )

    def read(self, pointer: ir.Value, lanes: int = LANES, count: ir.Value = None) -> ir.Value:
        """A vector from memory.

        With `count`, only that many elements are touched and the rest are zero.
        """
        element = pointer.type.pointee
        vector = ir.VectorType(element, lanes)
        pointer = self.bitcast(pointer, vector.as_pointer())
        if count is None:
            return self.load(pointer, align=1)
        indices = ir.VectorType(I32, lanes)(list(range(lanes)))
        mask = self.icmp_signed("<", indices, self.splat(self.trunc(count, I32), lanes))
        name = f"llvm.masked.load.v{lanes}{element.intrinsic_name}.p0"
        return self.intrinsic(name, vector, pointer, I32(1), mask, vector(None))

    def read_again(self) -> None:
        """Stops the compiler from keeping what was read so far in registers that we need."""
        self.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def opaque(self, number: ir.Value) -> ir.Value:
        """A count that the compiler cannot see. Unrolled, its loop would run out of registers."""
        return self.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [number], side_effect=False)

    def write(self, pointer: ir.Value, vector: ir.Value) -> None:
        self.store(vector, self.bitcast(pointer, vector.type.as_pointer()), align=1)

    def widen(self, value: ir.Value, kind: types.Type) -> ir.Value:
        """A stored scalar or vector as float32."""

        def shaped(element: ir.Type) -> ir.Type:
            return (
                ir.VectorType(element, value.type.count)
                if isinstance(value.type, ir.VectorType)
                else element
            )

        if kind == BFLOAT16:
            return self.bitcast(
                self.shl(self.zext(value, shaped(I32)), shaped(I32)(16)), shaped(F32)
            )
        if kind == FLOAT16:
            return self.fpext(self.bitcast(value, shaped(ir.HalfType())), shaped(F32))
        return value

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.intrinsic(f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)

    def dot_pairs(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        """`c` plus, in each lane, the products of two bfloat16 pairs."""
        return self.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, c, a, b)

    def paired(self, first: ir.Value, second: ir.Value) -> ir.Value:
        """Two vectors of floats, rounded to the bfloat16 pairs that `dot_pairs` takes."""
        shorts = ir.VectorType(I16, 2 * LANES)
        both = self.intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", shorts, second, first)
        return self.pick(both, [lane + half for lane in range(LANES) for half in (0, LANES)])

    def short_dots(
        self, pairs: list[tuple[ir.Value, ir.Value]], total: ir.Value = None
    ) -> ir.Value:
        """In each lane, `total` plus the products of all its 16-bit integers."""
        shorts = ir.VectorType(I16, 2 * LANES)
        for pair in pairs:
            left, right = (self.bitcast(words, shorts) for words in pair)
            if total and HAS_VNNI and (LANES == 8 or "+avx512vnni" in FEATURES):
                name = f"llvm.x86.avx512.vpdpwssd.{32 * LANES}"
                total = self.intrinsic(name, WORDS, total, *pair)
                continue
            if HAS_AVX2:
                name = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
                dots = self.intrinsic(name, WORDS, left, right)
            else:
                products = self.mul(
                    *(self.sext(x, ir.VectorType(I32, 2 * LANES)) for x in (left, right))
                )
                dots = self.add(*(self.pick(products, range(i, 2 * LANES, 2)) for i in range(2)))
            total = self.add(total, dots) if total else dots
        return total

    def totals(self, vectors: list[ir.Value]) -> ir.Value:
        """A vector whose lane i is the sum of `vectors[i]`. There are at most LANES of them."""
        even, odd = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
        for _ in range(LANES.bit_length() - 1):
            pairs = zip(vectors[::2], [*vectors[1::2], FLOATS(None)])
            vectors = [self.fadd(self.pick(a, even, b), self.pick(a, odd, b)) for a, b in pairs]
        return vectors[0]

    def exp_negative(self, x: ir.Value) -> ir.Value:
        """exp(x) for a scalar or vector x <= 0, to within float32 rounding; 0 once it is tiny."""
        real, is_vector = x.type, isinstance(x.type, ir.VectorType)
        integer, name = (WORDS, f"v{LANES}f32") if is_vector else (I32, "f32")

        def fma(first: ir.Value, second: ir.Value, third: ir.Value) -> ir.Value:
            return self.intrinsic(f"llvm.fma.{name}", real, first, second, third)

        whole = real(1.5 * 2**23)  # adding this rounds to an integer, and leaves it in the low bits
        shifted = fma(x, real(float(1 / np.log(2))), whole)
        power = self.fsub(shifted, whole)
        rest = fma(power, real(float(0.693359375 - np.log(2))), fma(power, real(-0.693359375), x))
        series = real(1 / 5040)
        for factorial in (720, 120, 24, 6, 2, 1, 1):
            series = fma(series, rest, real(1 / factorial))
        exponent = self.shl(self.add(self.bitcast(shifted, integer), integer(127)), integer(23))
        result = self.fmul(series, self.bitcast(exponent, real))
        return self.select(self.fcmp_ordered("<", x, real(-87.0)), real(0.0), result)

    def prefetch(self, pointer: ir.Value, read_once: bool) -> None:
        # On AMD, weights that bypass the outer caches leave them to the activations and the
        # interpreter.
        level = L1_ONLY if read_once and IS_AMD else EVERY_LEVEL
        if IS_ZEN_4:  # prefetching into its L1 costs up to a quarter of its bandwidth
            level = L2
        line, read, data = self.bitcast(pointer, I8.as_pointer()), I32(0), I32(1)
        self.intrinsic("llvm.prefetch.p0", ir.VoidType(), line, read, I32(level), data)


@primitive(lambda pointer, offset: pointer)
def at(b: Builder, kinds: Kinds, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return b.at(pointer, offset)


@primitive(lambda pointer, count: types.void)
def prefetch(b: Builder, kinds: Kinds, pointer: ir.Value, count: ir.Value) -> None:
    """Start loading a constant `count` of elements."""
    for offset in range(0, kinds[1].literal_value, 512 // kinds[0].dtype.bitwidth):
        b.prefetch(b.at(pointer, offset), read_once=False)


@primitive(lambda like, address: like)
def pointer_to(b: Builder, kinds: Kinds, like: ir.Value, address: ir.Value) -> ir.Value:
    return b.inttoptr(address, like.type)


@primitive(lambda pointer, index: types.float32)
def load(b: Builder, kinds: Kinds, pointer: ir.Value, index: ir.Value) -> ir.Value:
    return b.widen(b.load(b.at(pointer, index)), kinds[0].dtype)


@primitive(lambda pointer, index, value: types.void)
def store(b: Builder, kinds: Kinds, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    """Round a float32 to nearest even."""
    if kinds[0].dtype == BFLOAT16:
        bits = b.bitcast(value, I32)
        rounded = b.lshr(
            b.add(b.add(bits, I32(0x7FFF)), b.and_(b.lshr(bits, I32(16)), I32(1))), I32(16)
        )
        value = b.trunc(b.select(b.fcmp_unordered("uno", value, value), I32(0x7FC0), rounded), I16)
    elif kinds[0].dtype == FLOAT16:
        value = b.bitcast(b.fptrunc(value, ir.HalfType()), I16)
    b.store(value, b.at(pointer, index))


@primitive(lambda count, like=None: like or types.CPointer(types.float32))
def scratch(b: Builder, kinds: Kinds, count: ir.Value, like: ir.Value = None) -> ir.Value:
    """Stack memory for a constant `count` of elements: float32, or of the type that `like` points
    to."""
    with b.goto_entry_block():
        memory = b.alloca(F32 if like is None else like.type.pointee, kinds[0].literal_value)
    memory.align = 64
    return memory


@primitive(lambda counter: types.int64)
def increment(b: Builder, kinds: Kinds, counter: ir.Value) -> ir.Value:
    return b.atomic_rmw("add", counter, I64(1), "acq_rel")


@helper
def next_ticket(counter: Pointer, tickets: int, workers: int) -> int:
    """Hands out work as threads ask for it, since cores differ in speed.

    The last to ask resets the counter.
    """
    ticket = increment(counter)
    if ticket == tickets + workers - 1:
        counter[0] = 0
    return ticket


@primitive(lambda a, b: types.float32)
def larger(b: Builder, kinds: Kinds, first: ir.Value, second: ir.Value) -> ir.Value:
    """A maximum whose loops vectorise, unlike Python's."""
    return b.intrinsic("llvm.maximum.f32", F32, first, second)


@primitive(lambda x: types.float32)
def exp_negative(b: Builder, kinds: Kinds, x: ir.Value) -> ir.Value:
    return b.exp_negative(x)
