"""The CUDA path without a GPU: Triton's interpreter runs the kernels, and doubles stand in for flash and graphs."""

from collections import Counter
from types import SimpleNamespace

import op_cases
import pytest
import torch
from doubles import Graphs, host_reads
from stepping import assert_as_precise, stepwise_logits, with_fixed_experts
from tiny import ERNIE, HYBRID, MOE, assert_exact, greedy, left_padded, ours, stock, tokens

pytest.importorskip("triton")
from interpreting import mend_bfloat16, patch_once_a_launch

from exaone_ernie.modeling.cache.storage import Spares
from exaone_ernie.modeling.generation.speculation import Speculation
from exaone_ernie.modeling.ops.cuda import experts as cuda_experts
from exaone_ernie.modeling.ops.cuda import ops as cuda_ops

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py runs the real thing"),
    pytest.mark.usefixtures("no_grad"),
]
# The interpreter takes milliseconds for each program.
SMALL = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
SMALL |= {"vocab_size": 512, "num_hidden_layers": 2}
SETTINGS = {
    HYBRID: SMALL | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4},
    ERNIE: SMALL,
    MOE: SMALL | {"moe_intermediate_size": 8, "moe_layer_end_index": 1},
}
# For tests in which attention plays no part.
one_interface = pytest.mark.parametrize("flash", ["torch"], indirect=True)


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    mend_bfloat16(monkeypatch)
    patch_once_a_launch(monkeypatch)


@pytest.fixture
def graphs(monkeypatch):
    graphs, tiling = Graphs(cuda_ops.launch), cuda_ops.tiling
    monkeypatch.setattr("exaone_ernie.modeling.engine.engine.kernels_for", lambda device: cuda_ops.CudaOps)
    monkeypatch.setattr("exaone_ernie.modeling.cache.storage.SMALLEST_BUCKET", 4)
    monkeypatch.setattr(cuda_ops, "record_graph", graphs.record)
    for module in (cuda_ops, cuda_experts):
        monkeypatch.setattr(module, "launch", graphs.launch)
        monkeypatch.setattr(module, "tiling", lambda *args: tiling(*args) | {"BLOCK_N": 128, "BLOCK_K": 32})
    return graphs


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("case", op_cases.CUDA_CASES, ids=lambda c: c.__name__)
def test_kernel_equals_its_plain_op(case, dtype):
    op_cases.run(case, cuda_ops.CudaOps(), dtype, examples=10, largest=150)


@pytest.mark.parametrize("count", [1, 2, 140])
def test_matrices_deeper_than_a_tile(count):
    trial = op_cases.Trial(cuda_ops.CudaOps(), torch.float16, 0)
    x, matrices = trial.tensor(count, 1120), [trial.matrix(5, 1120, 4, 32), trial.matrix(3, 1120, 4, 32)]
    trial.check(trial.ops.linear(x, matrices), op_cases.PLAIN.linear(x, matrices))


@pytest.mark.parametrize("name", SETTINGS)
def test_models_decode_exactly_in_float32(checkpoint, graphs, name):
    folder, ids = checkpoint(name, **SETTINGS[name]), tokens(1, 9)
    model = ours(folder, backend="triton")
    assert_exact(stepwise_logits(model, ids, prompt=5), stock(folder)(ids).logits)
    assert model.last_backend == ("triton", "sdpa", None) and not graphs.tapes


@one_interface
@pytest.mark.parametrize("name", SETTINGS)
def test_models_err_no_more_than_stock_in_bfloat16(checkpoint, flash, graphs, name):
    folder, ids = checkpoint(name, **SETTINGS[name]), tokens(1, 16)
    model, peer = (with_fixed_experts(load(folder, torch.bfloat16)) for load in (ours, stock))
    truth = with_fixed_experts(stock(folder))(ids).logits
    assert_as_precise(stepwise_logits(model, ids), stepwise_logits(peer, ids), truth)
    assert model.last_backend == ("triton", "flash", None) and graphs.replays


@pytest.mark.parametrize("name", [HYBRID, MOE])
def test_graphs_stay_right_as_the_cache_grows_and_wraps_and_serve_a_second_call(checkpoint, flash, graphs, name):
    folder = checkpoint(name, **SETTINGS[name])
    model, peer, recorded = ours(folder, torch.float16, backend="triton"), stock(folder, torch.float16), []
    for ids in (tokens(1, 16), tokens(1, 16, seed=1)):
        truth, got = stock(folder)(ids).logits, stepwise_logits(model, ids, prompt=3)
        assert_as_precise(got, stepwise_logits(peer, ids, prompt=3), truth, prompt=3)
        assert (got - truth).abs().max() < 0.02
        recorded.append(len(graphs.tapes))
    assert model.last_backend == ("triton", "flash", None)
    assert 3 <= recorded[0] == recorded[1] and graphs.replays >= 26


@pytest.mark.parametrize("keeps_cache", [False, True])
def test_the_loop_that_runs_ahead_stops_where_stock_does(checkpoint, flash, graphs, keeps_cache):
    folder, batch = checkpoint(HYBRID, **SETTINGS[HYBRID]), left_padded([tokens(4), tokens(2, seed=1)])
    model, peer = ours(folder, torch.float16, backend="triton"), stock(folder)
    free = greedy(peer, **batch, count=9)
    options = {"eos_token_id": [int(free[0, 5]), int(free[1, 11])], "return_dict_in_generate": keeps_cache, **batch}
    got, wanted = greedy(model, **options), greedy(peer, **options)
    if keeps_cache:
        assert got.past_key_values.get_seq_length() == wanted.past_key_values.get_seq_length()
        got, wanted = got.sequences, wanted.sequences
    assert torch.equal(got, wanted) and (wanted[:, -2] == 0).any()


def test_launches_in_a_step(checkpoint, flash, graphs):
    """The double also fails the capture on any host read. FlashAttention's split-key decode is two launches."""

    def launches(name, **settings):
        model = ours(checkpoint(name, **SETTINGS[name] | settings), torch.float16, backend="triton")
        stepwise_logits(model, tokens(1, 3), prompt=2)
        counts = Counter(graphs.tapes[-1])
        return counts.total() + counts["_flash_attention_forward"] + counts["with_kvcache"]

    three_layers = {"num_hidden_layers": 3}
    assert launches(ERNIE, **three_layers) - launches(ERNIE) == 7
    assert launches(HYBRID, **three_layers, layer_types=["sliding_attention"] * 3) - launches(HYBRID) == 7
    assert launches(MOE, **three_layers, moe_layer_end_index=2) - launches(MOE) == 10


@one_interface
def test_graphs_are_bounded_and_dropped_when_the_model_changes(checkpoint, flash, graphs, monkeypatch):
    monkeypatch.setattr(cuda_ops.CudaOps, "spare_bytes", 1200)
    model, ids = ours(checkpoint(ERNIE, **SMALL), torch.float16), tokens(1, 12)
    before = stepwise_logits(model, ids, prompt=5)
    assert 0 < sum(storage.nbytes for storage in model.model.engine.surveys["model"][1].by_storage) <= 1200
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data = -weight.data
    moved = stepwise_logits(model, ids, prompt=9)
    replays = graphs.replays
    with model.model.layers[1].register_forward_hook(lambda *_: None):
        plain = stepwise_logits(model, ids, prompt=9)
    assert graphs.replays >= replays + 2 * 3  # the first layer and the final norm, around the hook
    assert (moved - plain).abs().max() < 0.02 < (moved - before)[:, -1].abs().max()


@pytest.mark.parametrize("when", ["at the check", "later"])
@one_interface
def test_a_failed_capture_is_said_once_and_survived(checkpoint, flash, graphs, monkeypatch, said, when):
    def fail(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    folder, ids = checkpoint(ERNIE, **SMALL), tokens(1, 6)
    model = ours(folder, torch.float16)
    if when == "later":
        model(ids)
    monkeypatch.setattr(cuda_ops, "record_graph", fail)
    assert (stepwise_logits(model, ids, prompt=3) - stock(folder)(ids).logits).abs().max() < 0.02
    assert len(said) == 1 and "stream is capturing" in said[0]


@one_interface
def test_one_spoilt_capture_does_not_turn_graphs_off(checkpoint, flash, graphs, monkeypatch, said):
    attempts = iter([lambda *_: torch.empty(-1)])  # a RuntimeError
    monkeypatch.setattr(cuda_ops, "record_graph", lambda *args: next(attempts, graphs.record)(*args))
    stepwise_logits(ours(checkpoint(ERNIE, **SMALL), torch.float16), tokens(1, 6), prompt=3)
    assert graphs.replays >= 2 and not said


@one_interface
def test_the_first_token_is_streamed_before_any_capture(checkpoint, flash, graphs):
    captures = []
    streamer = SimpleNamespace(put=lambda _: captures.append(len(graphs.tapes)), end=lambda: None)
    greedy(ours(checkpoint(ERNIE, **SMALL), torch.float16), tokens(1, 2), 3, streamer=streamer)
    assert captures == [0, 0, 1, 1]  # the prompt, and three tokens


@one_interface
def test_a_cache_above_the_budget_keeps_its_graph_while_the_gpu_has_room(checkpoint, flash, graphs, monkeypatch):
    monkeypatch.setattr(cuda_ops.CudaOps, "spare_bytes", 1)
    model, captures = ours(checkpoint(ERNIE, **SMALL), torch.float16), []
    for free in (1 << 30, 1 << 30, 0, 0):
        monkeypatch.setattr(Spares, "_free_bytes", lambda _, free=free: free)
        greedy(model, tokens(1, 3), 3)
        captures.append(len(graphs.tapes))
    assert captures == [1, 1, 1, 2]


@pytest.mark.parametrize("name", [HYBRID, ERNIE])
def test_a_few_tokens_are_checked_in_calls_that_split_the_keys(checkpoint, flash, graphs, name):
    folder, ids = checkpoint(name, **SETTINGS[name]), tokens(1, 12)
    model = ours(folder, torch.float16)
    cache = model(ids[:, :6]).past_key_values
    flash.clear()
    got = torch.cat([model(part, past_key_values=cache).logits for part in ids[:, 6:].split(3, 1)], 1)
    assert (got - stock(folder)(ids).logits[:, 6:]).abs().max() < 0.02
    assert flash and all(call["api"] == "kvcache" or (call["max_q"], call["window"]) == (1, (-1, -1)) for call in flash)


@one_interface
def test_a_drafted_round_waits_only_for_its_draft_and_for_float16s_overflow(checkpoint, flash, graphs, monkeypatch):
    waits = {"draft": [], "check": []}

    def counted(name, method):
        def call(*args):
            with host_reads() as reads:
                result = method(*args)
            waits[name].append(len(reads))
            return result

        return call

    model = ours(checkpoint(MOE, **SETTINGS[MOE]), torch.float16, backend="triton")
    first = greedy(model, tokens(1, 1), 4, use_mtp=True)  # which also checks and records each size
    # The engine would take the counting for a trace, and step down.
    monkeypatch.setattr("exaone_ernie.modeling.engine.engine.is_under_a_transform", lambda: False)
    for name in waits:
        monkeypatch.setattr(Speculation, name, counted(name, getattr(Speculation, name)))
    assert torch.equal(greedy(model, tokens(1, 1), 4, use_mtp=True), first)
    assert max(waits["draft"]) == max(waits["check"]) == 1


def test_a_tuned_tile_is_used_by_its_launch_alone(monkeypatch):
    def tile(tokens, matrices):
        tiles = cuda_ops.tiling(tokens, matrices, torch.float16)
        return [tiles[key] for key in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")]

    square = op_cases.Trial(None, torch.float16, 0).matrix(64, 64)  # as both Q and the output projection may be
    others = (9, [square]), (1, [square] * 3), (17, [square] * 3)
    before = [tile(*launch) for launch in others]
    monkeypatch.setitem(cuda_ops.TUNED, cuda_ops.tile_key(3, [square] * 3), cuda_ops.Tile(64, 32, 2, 5))
    assert tile(9, [square] * 3) == [16, 64, 32, 2, 5]
    assert [tile(*launch) for launch in others] == before


def test_the_router_has_a_program_for_each_expert(checkpoint, graphs, monkeypatch):
    grids = {}

    def launch(kernel, grid, *arguments, **constants):
        grids[kernel] = grid
        graphs.launch(kernel, grid, *arguments, **constants)

    monkeypatch.setattr(cuda_experts, "launch", launch)
    model = ours(checkpoint(MOE, **SETTINGS[MOE]), backend="triton")
    model(tokens(1, 1))
    assert grids[cuda_experts.route_kernel] == (model.config.moe_num_experts, 1)
