"""For each fused op, a comparison with its plain-torch definition on awkward sizes. Both backends run these."""

from itertools import accumulate
from random import Random

import torch

from exaone_ernie.modeling.moe.steps import expert_ops
from exaone_ernie.modeling.ops.experts import ExpertBank, ExpertWeights, RouterWeights
from exaone_ernie.modeling.ops.plain import Ops
from exaone_ernie.modeling.ops.spans import PagedSpans, Spans
from exaone_ernie.modeling.ops.weights import Destination, LowRank, Matrix, NormWeights, OwedNorm, Rotation

PLAIN = Ops()
# Either side of each tile's and block's size.
TOKENS = [1, 1, 2, 3, 5, 17, 33, 70]


def run(case, ops, dtype, examples=25, **options):
    """Seeded by hand, because a GPU machine may lack hypothesis."""
    for seed in range(examples):
        case(Trial(ops, dtype, seed, **options))


class Trial(Random):
    def __init__(self, ops, dtype, seed, device="cpu", largest=700):
        super().__init__(seed)
        self.ops, self.dtype, self.device, self.largest = ops, dtype, device, largest
        self.generator = torch.Generator().manual_seed(seed)

    def flip(self):
        return self.random() < 0.5

    def size(self):
        return self.randint(1, self.choice([4, 40, self.largest]))

    def tensor(self, *shape, dtype=None, scale=1.0):
        return (torch.randn(shape, generator=self.generator) * scale).to(self.device, dtype or self.dtype)

    def norm(self, width):
        return NormWeights(1 + self.tensor(width, scale=0.2), 1e-3)

    def matrix(self, rows, columns, bits=0, group=0, has_zeros=False):
        if not bits:
            return Matrix(self.tensor(rows, columns, scale=columns**-0.5))
        words = torch.randint(-(2**31), 2**31, (rows, columns * bits // 32), generator=self.generator).int()
        scales = self.tensor(rows, columns // (group or columns), scale=columns**-0.5 * 2.0 ** (2 - bits))
        if has_zeros:
            scales = torch.cat([scales, torch.randint(1 << bits, scales.shape, generator=self.generator).to(scales)], 1)
        return Matrix(words.to(self.device), scales, bits, has_zeros=has_zeros)

    def adapted(self, matrix, most_rank=20):
        """With up to two adapters, whose `up` may be a slice of a stack's."""
        for _ in range(self.randint(0, 2)):
            rank, step = self.choice([1, 3, most_rank]), self.randint(1, 2)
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
    tokens, width = t.randint(1, 4), t.size() + 1  # a lone sum can cancel, and has no size to judge by
    norm, delta = t.norm(width), t.tensor(tokens, width)
    for op, change in (("add_norm", delta), ("add_norm", None), ("norm_add", delta)):
        residual = t.tensor(tokens, width, dtype=torch.float32)
        copy = residual.clone()
        t.check(getattr(t.ops, op)(residual, change, norm), getattr(PLAIN, op)(copy, change, norm))
        torch.testing.assert_close(residual, copy)


def linear(t):
    x = t.tensor(t.choice(TOKENS), t.size())
    matrices = [t.matrix(t.size(), x.shape[1]) for _ in range(t.randint(1, 3))]
    t.check(t.ops.linear(x, matrices), PLAIN.linear(x, matrices))


def packed_linear(t):
    bits, group, has_zeros = t.choice([(4, 32, False), (4, 0, False), (4, 128, True), (8, 16, True), (8, 128, False)])
    x = t.tensor(t.choice(TOKENS), (group or 8) * t.randint(2, 5))
    x[:, 3] *= t.choice([1, 1000])  # as trained models' outliers
    matrices = [t.matrix(t.size(), x.shape[1], bits, group, has_zeros), t.matrix(3, x.shape[1])]
    if t.random() < 0.2:
        matrices[0] = matrices[0]._replace(order=torch.randperm(x.shape[1], generator=t.generator).to(t.device))
    t.check(t.ops.linear(x, matrices), PLAIN.linear(x.float(), matrices).to(t.dtype))


def adapters(t):
    x = t.tensor(t.choice(TOKENS), t.size())
    matrices = [t.adapted(t.matrix(t.size(), x.shape[1]), most_rank=300) for _ in range(t.randint(1, 3))]
    weights = [m.data.float() + sum(a.scale * a.up @ a.down for a in m.adapters) for m in matrices]
    t.check(t.ops.linear(x, matrices), (x.float() @ torch.cat(weights).T).to(t.dtype))


def swiglu(t):
    x, rows = t.tensor(t.choice(TOKENS), t.size(), scale=t.choice([1.0, 30.0])), t.size()
    gate, up = t.matrix(rows, x.shape[1]), t.matrix(rows, x.shape[1])
    t.check(t.ops.swiglu(x, gate, up), PLAIN.swiglu(x, gate, up), roundings=4)


def normed_products(t):
    width, rows, is_pre, is_gated = t.size(), t.size(), t.flip(), t.flip()
    delta, norm = t.tensor(1, width) if t.flip() or not is_pre else None, t.norm(width)
    total, matrices = t.tensor(1, width, dtype=torch.float32), [t.matrix(rows, width) for _ in range(3 - is_gated)]
    got, wanted = (OwedNorm(total, delta, torch.zeros_like(total), t.tensor(1, width), norm, is_pre) for _ in "gw")
    t.check(t.ops.normed_products(got, matrices, is_gated), PLAIN.normed_products(wanted, matrices, is_gated), 4)
    t.check(got.out, wanted.out)
    torch.testing.assert_close(got.new_total, wanted.new_total)


def rotate_store(t):
    size, rope, normed = t.choice([(6, "halves", True), (6, None, True), (40, "adjacent", False)])
    tokens, kv_heads = t.randint(1, 4), t.randint(1, 2)
    angles = (torch.arange(tokens) * 997)[:, None] * torch.rand(size // 2, generator=t.generator)
    angles = torch.stack([angles.cos(), angles.sin()], 1).to(t.device)
    rotation = Rotation(angles, rope, (t.norm(size), t.norm(size)) if normed else None)
    q, k, v = t.tensor(tokens, 5 * kv_heads, size).split([3 * kv_heads, kv_heads, kv_heads], 1)
    k = k.contiguous() if t.flip() else k  # as when an adapter computes it apart
    slots = torch.randperm(9, generator=t.generator)[:tokens].to(t.device, torch.int32)
    got = Destination(*(t.tensor(kv_heads, 9, size).transpose(0, 1) for _ in "kv"), slots)
    wanted = Destination(*(tensor.clone() for tensor in got))
    t.check(t.ops.rotate_store(q, k, v, rotation, got), PLAIN.rotate_store(q, k, v, rotation, wanted))
    t.check(got[0], wanted[0])
    assert torch.equal(got[1], wanted[1])


def draw_spans(t):
    queries = t.choices([1, 1, 2, 7, 45], k=t.randint(1, 3))
    window = t.choice([None, 1, 5, 270])
    lengths = [count + min(t.choice([0, 3, 255, 600]), (window or 999) - 1) for count in queries]
    if t.flip():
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
    spans, size = draw_spans(t), t.choice(sizes)
    kv_heads, group = t.randint(1, 2), t.choice([1, 4, 5])
    q = t.tensor(sum(spans.queries), kv_heads * group, size, scale=3.0)
    keys, values = (t.tensor(len(spans.queries) * spans.capacity or spans.end, kv_heads, size) for _ in "kv")
    inputs = q, keys, values, spans, size**-0.5 * t.choice([1, 0.3])
    t.check(t.ops.attend(*inputs), attention_by_definition(*inputs))


def attend_pages(t):
    queries = t.choices([1, 2, 45], k=t.randint(1, 3))
    lengths, page = [n + t.randint(0, 200) for n in queries], t.choice([1, 7, 256])
    counts = [-(-length // page) for length in lengths]
    pages = (torch.randperm(sum(counts), generator=t.generator) * page).split(counts)
    spans = PagedSpans(queries, lengths, [starts.tolist() for starts in pages], page)
    q, (keys, values) = t.tensor(sum(queries), 4, 72, scale=3.0), (t.tensor(spans.end, 2, 72) for _ in "kv")
    slots = torch.cat([(starts[:, None] + torch.arange(page)).flatten()[:n] for starts, n in zip(pages, lengths)])
    wanted = attention_by_definition(q, keys[slots], values[slots], Spans(queries, lengths), 0.1)
    t.check(t.ops.attend(q, keys, values, spans, 0.1), wanted)


def route(t):
    experts, x = t.randint(1, 70), t.tensor(t.choice([1, 3, 33]), t.size())
    weight = t.tensor(experts, x.shape[1], dtype=torch.float32, scale=x.shape[1] ** -0.5)
    bias = t.tensor(experts, dtype=torch.float32, scale=0.5 / experts)
    routing = RouterWeights(weight, bias, t.randint(1, min(experts, 8)), t.choice([1e-12, 0.8]))
    torch.testing.assert_close(expert_ops(t.ops).route(x, routing), expert_ops(PLAIN).route(x, routing))
    total = t.tensor(1, x.shape[1], dtype=torch.float32)
    owed = OwedNorm(total, x[:1], torch.zeros_like(total), torch.zeros_like(x[:1]), t.norm(x.shape[1]), True)
    got = expert_ops(t.ops).route(owed.out, routing, owed)
    t.check(owed.out, PLAIN.add_norm(total.clone(), x[:1], owed.norm))
    torch.testing.assert_close(got, expert_ops(PLAIN).route(owed.out, routing))


def experts(t):
    count, top_k, packing = t.randint(3, 9), t.randint(1, 3), t.choice([(), (), (4, 32), (4, 32, True)])
    width, inner = (32 * t.randint(2, 3) if packing else t.randint(1, 70) for _ in "wi")
    shapes = (inner, width), (inner, width), (width, inner)
    finish = (lambda matrix: t.adapted(matrix, most_rank=4)) if t.flip() else lambda matrix: matrix
    bank = ExpertBank([ExpertWeights(*(finish(t.matrix(*shape, *packing)) for shape in shapes)) for _ in range(count)])
    x = t.tensor(t.choice(TOKENS), width)
    skew = torch.arange(count) * t.choice([0.0, 0.4])  # leaves some experts idle and crowds others
    weights, chosen = (torch.rand(len(x), count, generator=t.generator) + skew).to(t.device).topk(top_k)
    shared = t.tensor(*x.shape) if t.flip() else None
    wanted = expert_ops(PLAIN).mix(x.float(), chosen, weights, bank, shared).to(t.dtype)
    t.check(expert_ops(t.ops).mix(x, chosen, weights, bank, shared), wanted, roundings=4)


# On a GPU, attention is FlashAttention's.
CUDA_CASES = [norms, linear, packed_linear, adapters, swiglu, normed_products, rotate_store, route, experts]
CASES = [*CUDA_CASES, attend, attend_pages]
