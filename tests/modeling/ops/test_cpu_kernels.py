"""The Numba kernels against the plain-torch ops, and against the ways that real programs use threads."""

import multiprocessing
import os
import subprocess
import sys

import op_cases
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import MOE, greedy, ours, tokens

from exaone_ernie.modeling.ops.cpu import ops as cpu_ops
from exaone_ernie.modeling.ops.cpu.matmul import ROW_BLOCK
from exaone_ernie.modeling.ops.cpu.ops import CpuOps
from exaone_ernie.modeling.ops.cpu.rough import RoughOps, blank_copies
from exaone_ernie.modeling.ops.cpu.shortlist import shortlist
from exaone_ernie.modeling.ops.spans import Spans
from exaone_ernie.modeling.ops.weights import Matrix

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", op_cases.CASES, ids=lambda case: case.__name__)
def test_kernel_equals_its_plain_op(case, dtype):
    op_cases.run(case, CpuOps(), dtype)


@pytest.mark.parametrize("gemm_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_other_processors_matrix_paths(monkeypatch, gemm_dtype):
    monkeypatch.setattr(cpu_ops, "torch_gemm", lambda *_: (2, gemm_dtype))
    monkeypatch.setattr("exaone_ernie.modeling.ops.weights.TILE_ELEMENTS", 1000)

    for case in (op_cases.linear, op_cases.packed_linear):
        op_cases.run(case, CpuOps(), torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_many_tokens_meet_packed_rows_in_several_panels(dtype):
    def case(t):
        bits, group, has_zeros = t.choice([4, 8]), t.choice([32, 64, 128]), t.flip()
        x = t.tensor(t.choice([17, 21, 264, 281]), group * t.randint(1, 19))
        x[t.randrange(len(x)), 3] *= 1000
        matrices = [t.matrix(t.size(), x.shape[1], bits, group, has_zeros) for _ in range(2)]
        got, wanted = t.ops.linear(x, matrices), op_cases.PLAIN.linear(x.float(), matrices).to(dtype)
        for rows in zip(got, wanted):  # one token's outlier must not excuse the others
            t.check(*rows)

    op_cases.run(case, CpuOps(), dtype, examples=16)


@pytest.mark.parametrize("workers", [1, 3])
def test_more_rows_than_the_threads_take_at_once(threads, workers):
    threads(workers)
    t = op_cases.Trial(CpuOps(), torch.bfloat16, 0)
    x, rows = t.tensor(32, 64), 7 * ROW_BLOCK + 5
    plain, packed = t.matrix(rows, 64), t.matrix(rows, 64, 4, 32)
    for matrix in (plain, packed):
        for inputs in (x[:1], x[:16], x):
            t.check(t.ops.linear(inputs, [matrix]), op_cases.PLAIN.linear(inputs.float(), [matrix]).to(x.dtype))

    (copy,) = blank_copies([(rows, 64, 4)])
    copy.fill(plain.data)
    error = RoughOps({}).product(x[:1], [copy], torch.float32) - x[:1].float() @ plain.data.float().T
    assert error.abs().max() < 0.5  # the products have a spread of 1


def test_more_threads_than_heads_split_the_keys(threads):
    threads(5)

    for case in (op_cases.attend, op_cases.linear):
        op_cases.run(case, CpuOps(), torch.float32, examples=6)


@pytest.mark.skipif(torch.cpu.get_capabilities().get("avx2") is not True, reason="emulates an older x86 processor")
def test_kernels_for_a_processor_with_avx2_only(tmp_path):
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+sse2,+avx,+avx2,+fma,+f16c"}
    selection = "test_kernel_equals_its_plain_op and bfloat16 and (linear or attend)"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", selection]
    result = subprocess.run(command, env=os.environ | older, capture_output=True, text=True)
    assert "4 passed" in result.stdout, result.stdout


@given(st.integers(1, 600), st.integers(1, 5), st.sampled_from([2, 4]), st.integers(0, 99))
def test_a_rough_product_is_exact_where_the_levels_can_hold_its_operands(rows, groups, bits, seed):
    draw = torch.Generator().manual_seed(seed)
    levels = torch.randint(16, (rows, groups, 32), generator=draw) - 8.0
    levels[..., 0] = -8
    if bits == 2:
        levels = torch.where(levels < 0, -1.5, 1.5)
    weight = (levels * 2.0 ** torch.randint(-3, 3, (rows, groups, 1), generator=draw)).flatten(1).bfloat16()
    x = torch.randint(-127, 128, (1, groups * 32), generator=draw).bfloat16()
    x[:, ::32] = 127
    weights, copies = (weight, -weight), blank_copies([(*weight.shape, bits)] * 2)
    for copy, source in zip(copies, weights):
        copy.fill(source)
    got = RoughOps({}).product(x, copies, torch.float32)
    torch.testing.assert_close(got, x.float() @ torch.cat(weights).float().T, atol=0.01, rtol=0)


@given(st.integers(1, 300), st.integers(1, 70), st.sampled_from([0, 0.5, 1]), st.integers(0, 99))
def test_a_shortlist_holds_the_best_rough_scores_and_their_exact_ones(rows, count, share_of_nan, seed):
    trial = op_cases.Trial(None, torch.bfloat16, seed)
    head, hidden, rough = trial.matrix(rows, 70), trial.tensor(1, 70), trial.tensor(1, rows)
    rough[:, : int(share_of_nan * rows)] = torch.nan
    ids, scores = shortlist(rough, head, hidden, count)
    best = rough[~rough.isnan()].sort(descending=True).values[:count]
    assert len(ids) == min(count, rows) and torch.equal(rough[0, ids[: len(best)]], best)
    torch.testing.assert_close(scores, hidden.float() @ head.data[ids].float().T)


AVX512 = ",+avx512f,+avx512bw,+avx512vl"
ROUGH_SCRIPT = """
import sys, torch
from exaone_ernie.modeling.ops.cpu import rough, simd
rough.HAS_AVX2 = simd.HAS_AVX2 = rough.LANES > 8
x, weight, copies = torch.randn(1, 64), torch.randn(99, 64), rough.blank_copies([(99, 64, 4)])
if rough.HAS_VNNI or rough.LANES > 8:  # only compiled, because this processor may lack it
    rough.RoughOps({}, recording=True).product(x, copies, torch.float32)
    ((function, _),) = rough.rough_product.compiled.values()
    sys.exit(("vpdpbusd" if rough.HAS_VNNI else "vpmaddubsw") not in function._library.get_asm_str())
copies[0].fill(weight)
got = rough.RoughOps({}).product(x, copies, torch.float32)
sys.exit(bool((got - x @ weight.T).norm() > 0.12 * got.norm()))
"""


@pytest.mark.skipif(torch.cpu.get_capabilities().get("avx2") is not True, reason="emulates other x86 processors")
@pytest.mark.parametrize("extra", ["", ",+avxvnni", AVX512, f"{AVX512},+avx512vnni"])
def test_the_portable_rough_kernel_runs_and_those_for_other_processors_compile(tmp_path, extra):
    features = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": f"+sse2,+avx,+avx2,+fma,+f16c{extra}"}
    environment = os.environ | features | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", ROUGH_SCRIPT], env=environment, check=True)


def test_a_rough_copy_refuses_a_matrix_of_another_shape():
    with pytest.raises(ValueError, match="shape"):
        blank_copies([(99, 64, 4)])[0].fill(torch.ones(98, 64))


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


@pytest.mark.parametrize("present", [1, 2, 7])
def test_a_replay_keeps_its_launches_in_order_with_however_many_threads_come(threads, present):
    """OpenMP may send fewer than were asked for, and the system may keep any of them waiting."""
    trial = op_cases.Trial(None, torch.bfloat16, 0)
    x, norm, matrices = trial.tensor(9, 4096), trial.norm(4096), [trial.matrix(64, 4096), trial.matrix(4096, 64)]

    def chain(ops):
        out, residual = x, ops.torch_op(x.float)
        ops.recorder.keep(residual)
        for _ in range(20):
            delta = ops.linear(ops.linear(out, matrices[:1]), matrices[1:])
            out = ops.add_norm(residual, delta, norm)
        return out

    threads(5)
    replay = CpuOps().capture(chain, x.device)
    threads(present)
    for _ in range(3):
        x.copy_(trial.tensor(9, 4096))
        assert torch.equal(replay(), chain(CpuOps()))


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


CACHED_KERNEL = """
import torch
from constants import NUMBER
from exaone_ernie.modeling.ops.cpu.launch import Kernel

@Kernel
def write(begin, end, arguments):
    arguments[0][0][0] = NUMBER

write.bind(1, 1, out := torch.zeros(1))()
((function, _),) = write.compiled.values()
print(int(out), function.cache_hits)
"""


def test_a_cached_kernel_is_compiled_again_when_a_file_beside_it_changes(tmp_path):
    def run(number):
        (tmp_path / "constants.py").write_text(f"NUMBER = {number}")
        return subprocess.check_output([sys.executable, "-B", tmp_path / "kernel.py"], text=True).strip()

    (tmp_path / "kernel.py").write_text(CACHED_KERNEL)
    assert [run(1), run(1), run(2)] == ["1 0", "1 1", "2 0"]
