"""The Numba kernels against the plain-torch ops, and against the ways that real programs use threads."""

import multiprocessing
import os
import subprocess
import sys

import op_cases
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import MOE, greedy, ours, tokens

from exaone_ernie.modeling.ops.cpu import ops as cpu_ops
from exaone_ernie.modeling.ops.cpu.ops import CpuOps
from exaone_ernie.modeling.ops.spans import Spans
from exaone_ernie.modeling.ops.weights import Matrix

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", op_cases.CASES, ids=lambda case: case.__name__)
def test_kernel_equals_its_plain_op(case, dtype):
    @given(st.data())
    def check(data):
        case(op_cases.Trial(CpuOps(), dtype, data.draw))

    check()


@pytest.mark.parametrize("gemm_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_other_processors_matrix_paths(monkeypatch, gemm_dtype):
    monkeypatch.setattr(cpu_ops, "torch_gemm", lambda *_: (2, gemm_dtype))
    monkeypatch.setattr("exaone_ernie.modeling.ops.weights.TILE_ELEMENTS", 1000)

    @given(st.data())
    def check(data):
        for case in (op_cases.linear, op_cases.packed_linear):
            case(op_cases.Trial(CpuOps(), torch.bfloat16, data.draw))

    check()


def test_more_threads_than_heads_split_the_keys(threads):
    threads(5)

    @settings(max_examples=6)
    @given(st.data())
    def check(data):
        for case in (op_cases.attend, op_cases.linear):
            case(op_cases.Trial(CpuOps(), torch.float32, data.draw))

    check()


@pytest.mark.skipif(torch.cpu.get_capabilities().get("avx2") is not True, reason="emulates an older x86 processor")
def test_kernels_for_a_processor_with_avx2_only(tmp_path):
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+sse2,+avx,+avx2,+fma,+f16c"}
    selection = "test_kernel_equals_its_plain_op and bfloat16 and (linear or attend)"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", selection]
    result = subprocess.run(command, env=os.environ | older, capture_output=True, text=True)
    assert "3 passed" in result.stdout, result.stdout


def test_tensors_that_do_not_fit_are_refused():
    x, weight, ops = torch.ones(2, 8), torch.ones(4, 8), CpuOps()
    for inputs, matrix in [
        (x, weight[:, :7].contiguous()),
        (x, torch.ones(8, 4).T),
        (torch.ones(2, 16)[:, ::2], weight),
        (x, weight.int()),
        (x, weight.to("meta")),
    ]:
        with pytest.raises(ValueError, match=r"fit|contiguous"):
            ops.linear(inputs, [Matrix(matrix)])
    with pytest.raises(ValueError, match="does not fit"):
        ops.linear(torch.ones(1, 32), [Matrix(torch.ones(4, 4, dtype=torch.int32), torch.ones(3, 1), 4)])
    with pytest.raises(ValueError, match="do not fit"):
        ops.attend(torch.ones(1, 2, 8), torch.ones(5, 1, 8), torch.ones(5, 1, 8), Spans([1], [6]), 1.0)


def generate_in_worker(batch):
    return greedy(MODEL, batch[0])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_data_loader_can_generate(checkpoint, threads):
    global MODEL
    threads(2)
    MODEL = ours(checkpoint(MOE), backend="numba")
    wanted = greedy(MODEL, tokens(1, 5), 3)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
    (got,) = torch.utils.data.DataLoader([tokens(1, 5)], collate_fn=generate_in_worker, **options)
    assert torch.equal(got[:, :8], wanted)


def test_kernels_compile_where_no_cache_can_be_written(monkeypatch):
    from exaone_ernie.modeling.ops.cpu.kernels import silu_product
    from exaone_ernie.modeling.ops.cpu.launch import Kernel

    def read_only(*args, **kwargs):
        raise PermissionError("read-only file system")

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", read_only)
    gate_up, out = torch.tensor([[1.0, 3.0]]), torch.empty(1, 1)
    Kernel(silu_product.body).bind(1, 1, gate_up, out, 1)()
    torch.testing.assert_close(out[0, 0], 3 * torch.sigmoid(torch.tensor(1.0)))
