"""Triton kernels for everything around the matrix products. All compute in float32 and round once, when they store."""

try:
    import triton
    import triton.language as tl
except ImportError as error:  # inside `try`, so that transformers does not require Triton of every user
    raise ImportError("Triton is not installed; `pip install triton` makes this model much faster on a GPU") from error


@triton.jit
def norm_kernel(
    residual: tl.tensor, delta: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, HAS_DELTA: tl.constexpr, PRE_NORM: tl.constexpr,
) -> None:  # fmt: skip
    """One token: `add_norm` if PRE_NORM, else `norm_add`."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(residual + offsets, inside, 0.0)
    scale = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if HAS_DELTA:
        change = tl.load(delta + offsets, inside, 0.0).to(tl.float32)
        if not PRE_NORM:
            change = change * tl.rsqrt(tl.sum(change * change) / WIDTH + eps) * scale
        total += change
        tl.store(residual + offsets, total, inside)
    if PRE_NORM:
        total = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * scale
    tl.store(out + offsets, total, inside)


@triton.jit(do_not_specialize=["slot_count"], do_not_specialize_on_alignment=["slots"])
def rotate_store_kernel(
    qkv: tl.tensor, rotation: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, q_eps: float, k_eps: float,
    out: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor,
    slot_count: int, slot_stride: int, head_stride: int,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    NORMED: tl.constexpr, ROTATED: tl.constexpr, ADJACENT: tl.constexpr,
) -> None:  # fmt: skip
    """One query or key head of one token. A key head takes its value head along."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    pairs = tl.arange(0, BLOCK)
    inside = pairs < SIZE // 2
    left = 2 * pairs if ADJACENT else pairs
    right = left + 1 if ADJACENT else left + SIZE // 2
    source = qkv + (token * (Q_HEADS + 2 * KV_HEADS) + head) * SIZE
    first = tl.load(source + left, inside, 0.0).to(tl.float32)
    second = tl.load(source + right, inside, 0.0).to(tl.float32)
    if NORMED:
        weight, eps = q_weight, q_eps
        if head >= Q_HEADS:
            weight, eps = k_weight, k_eps
        scale = tl.rsqrt(tl.sum(first * first + second * second) / SIZE + eps)
        first = first * scale * tl.load(weight + left, inside, 0.0).to(tl.float32)
        second = second * scale * tl.load(weight + right, inside, 0.0).to(tl.float32)
    if ROTATED:
        cos = tl.load(rotation + token * SIZE + pairs, inside, 0.0)
        sin = tl.load(rotation + token * SIZE + SIZE // 2 + pairs, inside, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    if head < Q_HEADS:
        target = out + (token * Q_HEADS + head) * SIZE
        tl.store(target + left, first, inside)
        tl.store(target + right, second, inside)
    else:
        slot = tl.load(slots + token).to(tl.int64)
        offset = slot * slot_stride + (head - Q_HEADS).to(tl.int64) * head_stride
        if (slot >= 0) & (slot < slot_count):
            tl.store(keys + offset + left, first, inside)
            tl.store(keys + offset + right, second, inside)
            tl.store(values + offset + left, tl.load(source + KV_HEADS * SIZE + left, inside), inside)
            tl.store(values + offset + right, tl.load(source + KV_HEADS * SIZE + right, inside), inside)


@triton.jit
def gate_kernel(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * token * WIDTH + columns, columns < WIDTH).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


@triton.jit
def route_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, chosen: tl.tensor, weights: tl.tensor, norm_min: float,
    WIDTH: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One token's logits, softmax and top k. Ties go to the lower index, as in torch's CUDA top-k."""
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_E)
    exists = experts < EXPERTS
    products = tl.zeros((BLOCK_E, BLOCK_K), tl.float32)
    for start in range(0, WIDTH, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        row = tl.load(x + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        inside = exists[:, None] & (columns < WIDTH)[None, :]
        products += tl.load(weight + experts[:, None] * WIDTH + columns[None, :], inside, 0.0) * row[None, :]
    logits = tl.where(exists, tl.sum(products, 1), -float("inf"))
    probabilities = tl.exp(logits - tl.max(logits))
    probabilities = probabilities / tl.sum(probabilities)
    scores = probabilities + tl.load(bias + experts, exists, 0.0)
    scores = tl.where(exists, tl.where(scores == scores, scores, 0.0), -float("inf"))  # NaN must not pick a wild index
    ranks = tl.full((BLOCK_E,), TOP_K, tl.int32)
    for rank in range(TOP_K):
        is_best = experts == tl.argmax(scores, 0, tie_break_left=True)
        ranks = tl.where(is_best, rank, ranks)
        scores = tl.where(is_best, -float("inf"), scores)
    taken = ranks < TOP_K
    total = tl.maximum(tl.sum(tl.where(taken, probabilities, 0.0)), norm_min)
    tl.store(chosen + token * TOP_K + ranks, experts, taken)
    tl.store(weights + token * TOP_K + ranks, probabilities / total, taken)


@triton.jit
def combine_kernel(
    outputs: tl.tensor, weights: tl.tensor, shared: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, HAS_SHARED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A token's weighted expert outputs, summed in a fixed order, on top of the shared experts'."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    if HAS_SHARED:
        total += tl.load(shared + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        total += tl.load(weights + pair) * tl.load(outputs + pair * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, inside)
