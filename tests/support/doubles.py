"""CPU stand-ins for what only a GPU has: both FlashAttention interfaces, and CUDA graphs.

They are strict. Each refuses what the real thing refuses, and the graph freezes what a real capture freezes.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


def attend_one(q, k, v, causal, window, scale):
    """FlashAttention's conventions: queries align with the end of the keys, and both window bounds are inclusive."""
    assert len(q) and len(k), "an empty sequence"
    k, v = (t.float().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    age = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    left, right = window[0], 0 if causal else window[1]
    hidden = ((age > left) & (left >= 0)) | ((age < -right) & (right >= 0))
    scores = torch.einsum("thd,shd->hts", q.float(), k) * scale
    return torch.einsum("hts,shd->thd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v).to(q.dtype)


def check_inputs(q, k, v, *tables):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.shape[-1] % 8 == 0 and q.shape[-1] <= 256 and q.shape[-2] % k.shape[-2] == 0 and k.shape == v.shape
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert all(t is None or (t.dtype == torch.int32 and t.is_contiguous()) for t in tables)


def varlen(q, k, v, cu_q, cu_k, max_q, max_k, causal, window, scale, used=None):
    check_inputs(q, k, v, cu_q, cu_k, used)
    assert q.ndim == k.ndim == 3 and len(cu_q) == len(cu_k) and cu_q[0] == 0 and cu_q[-1] == len(q)
    lengths = cu_k.diff() if used is None else used
    assert len(lengths) == len(cu_q) - 1 and cu_q.diff().max() <= max_q and lengths.max() <= max_k
    assert (cu_k[:-1] + lengths).max() <= len(k)
    bounds = zip(cu_q[:-1], cu_q[1:], cu_k[:-1], cu_k[:-1] + lengths)
    return torch.cat([attend_one(q[a:b], k[c:d], v[c:d], causal, window, scale) for a, b, c, d in bounds])


@contextmanager
def torch_flash(calls):
    """Puts CPU kernels under the real aten ops, so torch checks the call's schema and supplies the autograd rule."""

    # The arguments of torch 2.11, the oldest we support.
    def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale=None,
                window_size_left=None, window_size_right=None, seqused_k=None):  # fmt: skip
        assert not dropout and not debug
        window = window_size_left, window_size_right
        calls.append({"api": "torch", "max_q": max_q, "window": window})
        out = varlen(q, k, v, cu_q, cu_k, max_q, max_k, causal, window, scale, seqused_k)
        return out, torch.tensor(float(seqused_k is not None)), *(torch.empty(0) for _ in range(3))

    def backward(grad, q, k, v, out, had_seqused, cu_q, cu_k, max_q, max_k, dropout, causal, state, unused, *,
                 scale=None, window_size_left=None, window_size_right=None):  # fmt: skip
        assert not had_seqused, "the backward pass does not know seqused_k"
        calls.append({"api": "torch backward"})
        rest = cu_q, cu_k, max_q, max_k, causal, (window_size_left, window_size_right), scale
        return torch.func.vjp(lambda *inputs: varlen(*inputs, *rest), q, k, v)[1](grad)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


class FlashPackage:
    """The two functions of flash-attn 2.7 and 2.8 that we call."""

    def __init__(self, calls):
        self.calls = calls

    def flash_attn_varlen_func(self, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
                               softmax_scale=None, causal=False, window_size=(-1, -1)):  # fmt: skip
        assert not dropout_p
        self.calls.append({"api": "varlen", "max_q": max_seqlen_q, "window": window_size})
        return varlen(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window_size, softmax_scale
        )

    def flash_attn_with_kvcache(self, q, k_cache, v_cache, *, cache_seqlens=None, cache_batch_idx=None,
                                cache_leftpad=None, softmax_scale=None, causal=False,
                                window_size=(-1, -1)):  # fmt: skip
        assert not (torch.is_grad_enabled() and q.requires_grad), "there is no backward pass"
        self.calls.append({"api": "kvcache", "max_q": q.shape[1], "window": window_size})
        tables = cache_seqlens, cache_batch_idx, cache_leftpad
        return with_kvcache(q, k_cache, v_cache, *tables, causal, window_size, softmax_scale)


# One op, as it is one launch: a graph must record the call, not the reads inside it.
@torch.library.custom_op(
    "doubles::with_kvcache",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor ends, Tensor rows, Tensor starts, bool causal, int[] window, "
    "float scale) -> Tensor",
)
def with_kvcache(q, k, v, ends, rows, starts, causal, window, scale):
    check_inputs(q, k, v, ends, rows, starts)
    assert q.ndim == k.ndim == 4 and len(q) == len(ends) == len(rows) == len(starts) and ends.max() <= k.shape[1]
    bounds = zip(q, rows, starts, ends)
    return torch.stack([attend_one(x, k[row, a:b], v[row, a:b], causal, window, scale) for x, row, a, b in bounds])


@contextmanager
def host_reads():
    """Lists the calls that would make the host wait for a GPU. Those inside an op or a kernel do not count."""
    reads, waiting_ops = [], (aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.masked_select, aten.equal)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket in waiting_ops:
                reads.append(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    def watched(name, method):
        def read(*args, **kwargs):
            if torch._C._len_torch_dispatch_stack():
                reads.append(name)
            return method(*args, **kwargs)

        return read

    methods = {name: watched(name, getattr(torch.Tensor, name)) for name in ("tolist", "numpy", "cpu")}
    with patch.multiple(torch.Tensor, **methods), Watch():
        yield reads


class Graphs(TorchDispatchMode):
    """Records torch ops and kernel launches with their arguments, and replays them on the same memory."""

    NO_LAUNCH = (aten.empty, aten.new_empty, aten.empty_like)

    def __init__(self, launch):
        super().__init__()
        self.real_launch, self.tape, self.tapes, self.replays = launch, None, [], 0

    def launch(self, kernel, grid, *arguments, **constants):
        def call():
            with _disable_current_modes():
                self.real_launch(kernel, grid, *arguments, **constants)

        if self.tape is not None:
            self.tape.append((kernel.fn.__name__, call))
        call()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket is not aten.lift_fresh, "a graph cannot copy a new tensor from the host"
        result = op(*args, **kwargs or {})

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs or {}))):
                old.copy_(new)

        if not op.is_view and op.overloadpacket not in self.NO_LAUNCH:
            self.tape.append((op.overloadpacket.__name__, again))
        return result

    def record(self, run, device):
        self.tape = tape = []
        try:
            with host_reads() as reads, self:
                result = run()
        finally:
            self.tape = None
        assert not reads, f"{reads} make the host wait"
        result.fill_(torch.nan)  # a capture computes nothing
        self.tapes.append([name for name, _ in tape])

        def replay():
            self.replays += 1
            for _, call in tape:
                call()
            return result

        return replay
