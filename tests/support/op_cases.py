"""For each fused op, a comparison with its plain-torch definition on awkward sizes. Both backends run these."""

from itertools import accumulate

import torch
from hypothesis import strategies as st

from exaone_ernie.modeling.moe.steps import expert_ops
from exaone_ernie.modeling.ops.experts import ExpertBank, ExpertWeights, RouterWeights
from exaone_ernie.modeling.ops.plain import Ops
from exaone_ernie.modeling.ops.spans import PagedSpans, Spans
from exaone_ernie.modeling.ops.weights import Destination, LowRank, Matrix, NormWeights, Rotation

PLAIN = Ops()
# Either side of each tile's and block's size.
TOKENS = st.sampled_from([1, 2, 3, 5, 17, 33, 70])


class Trial:
    def __init__(self, ops, dtype, draw, device="cpu", largest=700):
        self.ops, self.dtype, self.draw, self.device, self.largest = ops, dtype, draw, device, largest
        self.generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))

    def size(self):
        return self.draw(st.integers(1, 40) | st.integers(1, self.largest))

    def tensor(self, *shape, dtype=None, scale=1.0):
        return (torch.randn(shape, generator=self.generator) * scale).to(self.device, dtype or self.dtype)

    def norm(self, width):
        return NormWeights(1 + self.tensor(width, scale=0.2), 1e-3)

    def matrix(self, rows, columns, bits=0, group=0):
        if not bits:
            return Matrix(self.tensor(rows, columns, scale=columns**-0.5))
        words = torch.randint(-(2**31), 2**31, (rows, columns * bits // 32), generator=self.generator).int()
        scales = self.tensor(rows, columns // (group or columns), scale=columns**-0.5 * 2.0 ** (2 - bits))
        return Matrix(words.to(self.device), scales, bits)

    def adapted(self, matrix, most_rank=20):
        """With up to two adapters, whose `up` may be a slice of a stack's."""
        for _ in range(self.draw(st.integers(0, 2))):
            rank, step = self.draw(st.sampled_from([1, 3, most_rank])), self.draw(st.integers(1, 2))
            down = self.tensor(rank, matrix.columns, dtype=torch.float32, scale=matrix.columns**-0.5)
            up = self.tensor(matrix.rows, rank * step, dtype=torch.float32, scale=rank**-0.5)[:, ::step]
            matrix = matrix.adapted(LowRank(down, up, 0.7), "weight")
        return matrix

    def check(self, got, wanted, roundings=2):
        """Each element within a few of the dtype's roundings of the output's size."""
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        unit = max(torch.finfo(self.dtype).eps, 2e-6) * wanted.abs().max().item()
        torch.testing.assert_close(got.float(), wanted.float(), atol=roundings * unit, rtol=0)


def norms(t):
    tokens, width = t.draw(st.integers(1, 4)), t.size()
    norm, delta = t.norm(width), t.tensor(tokens, width)
    for op, change in (("add_norm", delta), ("add_norm", None), ("norm_add", delta)):
        residual = t.tensor(tokens, width, dtype=torch.float32)
        copy = residual.clone()
        t.check(getattr(t.ops, op)(residual, change, norm), getattr(PLAIN, op)(copy, change, norm))
        torch.testing.assert_close(residual, copy)


def linear(t):
    x = t.tensor(t.draw(TOKENS), t.size())
    matrices = [t.matrix(t.size(), x.shape[1]) for _ in range(t.draw(st.integers(1, 3)))]
    t.check(t.ops.linear(x, matrices), PLAIN.linear(x, matrices))


def packed_linear(t):
    bits, group = t.draw(st.sampled_from([(4, 32), (4, 0), (4, 256), (8, 16), (8, 128)]))
    x = t.tensor(t.draw(TOKENS), (group or 8) * t.draw(st.integers(2, 5)))
    matrices = [t.matrix(t.size(), x.shape[1], bits, group), t.matrix(3, x.shape[1])]
    t.check(t.ops.linear(x, matrices), PLAIN.linear(x.float(), matrices).to(t.dtype))


def adapters(t):
    x = t.tensor(t.draw(TOKENS), t.size())
    matrices = [t.adapted(t.matrix(t.size(), x.shape[1]), most_rank=300) for _ in range(t.draw(st.integers(1, 3)))]
    weights = [m.data.float() + sum(a.scale * a.up @ a.down for a in m.adapters) for m in matrices]
    t.check(t.ops.linear(x, matrices), (x.float() @ torch.cat(weights).T).to(t.dtype))


def swiglu(t):
    x, rows = t.tensor(t.draw(TOKENS), t.size(), scale=t.draw(st.sampled_from([1.0, 30.0]))), t.size()
    gate, up = t.matrix(rows, x.shape[1]), t.matrix(rows, x.shape[1])
    t.check(t.ops.swiglu(x, gate, up), PLAIN.swiglu(x, gate, up), roundings=4)


def rotate_store(t):
    size, rope, normed = t.draw(st.sampled_from([(6, "halves", True), (6, None, True), (40, "adjacent", False)]))
    tokens, kv_heads = t.draw(st.integers(1, 4)), t.draw(st.integers(1, 2))
    angles = (torch.arange(tokens) * 997)[:, None] * torch.rand(size // 2, generator=t.generator)
    angles = torch.stack([angles.cos(), angles.sin()], 1).to(t.device)
    rotation = Rotation(angles, rope, (t.norm(size), t.norm(size)) if normed else None)
    q, k, v = t.tensor(tokens, 5 * kv_heads, size).split([3 * kv_heads, kv_heads, kv_heads], 1)
    k = k.contiguous() if t.draw(st.booleans()) else k  # as when an adapter computes it apart
    slots = torch.randperm(9, generator=t.generator)[:tokens].to(t.device, torch.int32)
    got = Destination(*(t.tensor(kv_heads, 9, size).transpose(0, 1) for _ in "kv"), slots)
    wanted = Destination(*(tensor.clone() for tensor in got))
    t.check(t.ops.rotate_store(q, k, v, rotation, got), PLAIN.rotate_store(q, k, v, rotation, wanted))
    t.check(got[0], wanted[0])
    assert torch.equal(got[1], wanted[1])


def draw_spans(draw):
    queries = draw(st.lists(st.sampled_from([1, 1, 2, 7, 45]), min_size=1, max_size=3))
    window = draw(st.sampled_from([None, 1, 5, 270]))
    lengths = [count + min(draw(st.sampled_from([0, 3, 255, 600])), (window or 999) - 1) for count in queries]
    if draw(st.booleans()):
        return Spans(queries, lengths, window)
    capacity = max(lengths) + 3
    return Spans(queries, lengths, window, [row * capacity + row for row in range(len(queries))], capacity)


def attention_by_definition(q, keys, values, spans, scale):
    outputs = []
    for first, count, start, length in zip([0, *accumulate(spans.queries)], spans.queries, spans.starts, spans.lengths):
        for i in range(count):
            end = start + length - count + i + 1
            seen = slice(max(start, end - (spans.window or length)), end)
            k, v = (t[seen].double().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (keys, values))
            weights = (torch.einsum("hd,shd->hs", q[first + i].double(), k) * scale).softmax(-1)
            outputs.append(torch.einsum("hs,shd->hd", weights, v))
    return torch.stack(outputs).to(q.dtype)


def attend(t, sizes=(6, 72)):
    spans, size = draw_spans(t.draw), t.draw(st.sampled_from(sizes))
    kv_heads, group = t.draw(st.integers(1, 2)), t.draw(st.sampled_from([1, 4, 5]))
    q = t.tensor(sum(spans.queries), kv_heads * group, size, scale=3.0)
    keys, values = (t.tensor(len(spans.queries) * spans.capacity or spans.end, kv_heads, size) for _ in "kv")
    inputs = q, keys, values, spans, size**-0.5 * t.draw(st.sampled_from([1, 0.3]))
    t.check(t.ops.attend(*inputs), attention_by_definition(*inputs))


def attend_pages(t):
    queries = t.draw(st.lists(st.sampled_from([1, 2, 45]), min_size=1, max_size=3))
    lengths, page = [n + t.draw(st.integers(0, 200)) for n in queries], t.draw(st.sampled_from([1, 7, 256]))
    counts = [-(-length // page) for length in lengths]
    pages = (torch.randperm(sum(counts), generator=t.generator) * page).split(counts)
    spans = PagedSpans(queries, lengths, [starts.tolist() for starts in pages], page)
    q, (keys, values) = t.tensor(sum(queries), 4, 72, scale=3.0), (t.tensor(spans.end, 2, 72) for _ in "kv")
    slots = torch.cat([(starts[:, None] + torch.arange(page)).flatten()[:n] for starts, n in zip(pages, lengths)])
    wanted = attention_by_definition(q, keys[slots], values[slots], Spans(queries, lengths), 0.1)
    t.check(t.ops.attend(q, keys, values, spans, 0.1), wanted)


def route(t):
    experts, x = t.draw(st.integers(1, 70)), t.tensor(t.draw(st.sampled_from([1, 3, 33])), t.size())
    weight = t.tensor(experts, x.shape[1], dtype=torch.float32, scale=x.shape[1] ** -0.5)
    bias = t.tensor(experts, dtype=torch.float32, scale=0.5 / experts)
    routing = RouterWeights(
        weight, bias, t.draw(st.integers(1, min(experts, 8))), t.draw(st.sampled_from([1e-12, 0.8]))
    )
    torch.testing.assert_close(expert_ops(t.ops).route(x, routing), expert_ops(PLAIN).route(x, routing))


def experts(t):
    count, top_k, packing = t.draw(st.integers(3, 9)), t.draw(st.integers(1, 3)), t.draw(st.sampled_from([(), (4, 32)]))
    width, inner = (32 * t.draw(st.integers(2, 3)) if packing else t.draw(st.integers(1, 70)) for _ in "wi")
    shapes = (inner, width), (inner, width), (width, inner)
    finish = (lambda matrix: t.adapted(matrix, most_rank=4)) if t.draw(st.booleans()) else lambda matrix: matrix
    bank = ExpertBank([ExpertWeights(*(finish(t.matrix(*shape, *packing)) for shape in shapes)) for _ in range(count)])
    x = t.tensor(t.draw(TOKENS), width)
    skew = torch.arange(count) * t.draw(st.sampled_from([0.0, 0.4]))  # leaves some experts idle and crowds others
    weights, chosen = (torch.rand(len(x), count, generator=t.generator) + skew).to(t.device).topk(top_k)
    shared = t.tensor(*x.shape) if t.draw(st.booleans()) else None
    wanted = expert_ops(PLAIN).mix(x.float(), chosen, weights, bank, shared).to(t.dtype)
    t.check(expert_ops(t.ops).mix(x, chosen, weights, bank, shared), wanted, roundings=4)


# On a GPU, attention is FlashAttention's.
CUDA_CASES = [norms, linear, packed_linear, adapters, swiglu, rotate_store, route, experts]
CASES = [*CUDA_CASES, attend, attend_pages]
