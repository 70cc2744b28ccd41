"""The real CUDA path. Nothing here runs without an NVIDIA GPU."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import op_cases
import pytest
import torch
from stepping import assert_as_precise, assert_gradients_as_precise, stepwise_logits, with_fixed_experts
from tiny import FAMILIES, HYBRID, MOE, assert_exact, greedy, left_padded, ours, stock, tokens

from exaone_ernie.modeling.ops import flash as attention_flash

pytestmark = pytest.mark.gpu


def batch():
    return {key: value.cuda() for key, value in left_padded([tokens(30), tokens(7, seed=1)]).items()}


def with_waits(mode, method):
    """In mode "error", `method` raises if it makes the host wait for the device."""

    def call(*args):
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(mode)
        try:
            return method(*args)
        finally:
            torch.cuda.set_sync_debug_mode(before)

    return call


@pytest.fixture(params=["torch", "package"])
def real_flash(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(attention_flash, "flash_package", lambda: None)
    elif attention_flash.flash_package() is None:
        pytest.skip("flash-attn is not installed")


@pytest.mark.parametrize("case", op_cases.CUDA_CASES, ids=lambda c: c.__name__)
def test_kernel_equals_its_plain_op(case):
    from exaone_ernie.modeling.ops.cuda.ops import CudaOps

    op_cases.run(case, CudaOps(), torch.bfloat16, examples=4, device="cuda")


def test_flash_equals_the_definition(real_flash):
    class Flash:
        attend = staticmethod(attention_flash.flash_attention)

    op_cases.run(partial(op_cases.attend, sizes=(64, 128)), Flash, torch.bfloat16, device="cuda")


@pytest.mark.parametrize("name", FAMILIES)
def test_graphs_err_no_more_than_stock(checkpoint, real_flash, small_buckets, no_grad, name):
    folder, ids = checkpoint(name), tokens(2, 48).cuda()
    model = with_fixed_experts(ours(folder, torch.bfloat16, backend="triton").cuda())
    stocks = stepwise_logits(with_fixed_experts(stock(folder, torch.bfloat16).cuda()), ids)
    truth = with_fixed_experts(stock(folder))(ids.cpu()).logits
    for _ in range(2):
        assert_as_precise(stepwise_logits(model, ids), stocks, truth)
    recordings = model.model.engine.surveys["model"][1]
    assert model.last_backend == ("triton", "flash", None) and recordings.works and recordings.by_storage


@pytest.mark.parametrize("name", [HYBRID, MOE])
def test_float32_equals_stock(checkpoint, no_grad, name):
    model, peer = ours(checkpoint(name), backend="triton").cuda(), stock(checkpoint(name)).cuda()
    assert_exact(stepwise_logits(model, tokens(1, 40).cuda()), peer(tokens(1, 40).cuda()).logits)
    for options in ({"eos_token_id": list(range(3, 40))}, {"do_sample": True, "top_p": 0.9}):
        answers = [(torch.manual_seed(0), greedy(m, **batch(), **options))[1] for m in (model, peer)]
        assert torch.equal(*answers)


def test_the_decode_step_never_waits_for_the_device(checkpoint, no_grad, monkeypatch):
    from exaone_ernie.modeling.generation.passes import Passes

    model = ours(checkpoint(MOE), torch.bfloat16, backend="triton").cuda()
    first = greedy(model, **batch())
    monkeypatch.setattr(Passes, "logits", with_waits("error", Passes.logits))
    assert torch.equal(greedy(model, **batch()), first)


def test_two_threads_sample_on_one_model(checkpoint):
    model = ours(checkpoint(HYBRID), torch.bfloat16, backend="triton").cuda()
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda _: greedy(model, **batch(), do_sample=True, top_k=1), range(4)))
    assert all(torch.equal(answer[:, :33], answers[0][:, :33]) for answer in answers)


@pytest.mark.parametrize("name", [HYBRID, MOE])
def test_gradients_through_flash(checkpoint, real_flash, name):
    def gradients(load, dtype):
        model, ids = with_fixed_experts(load(checkpoint(name), dtype)).cuda().train(), tokens(4, 64).cuda()
        model(ids, labels=ids).loss.backward()
        return {key: weight.grad.float() for key, weight in model.named_parameters() if weight.grad is not None}

    got, stocks = (gradients(load, torch.bfloat16) for load in (ours, stock))
    assert_gradients_as_precise(got, stocks, gradients(stock, torch.float32))


def test_a_model_split_between_gpu_and_cpu_calls_its_offloaded_modules(checkpoint, no_grad):
    pytest.importorskip("accelerate")
    places = {"model.embed_tokens": 0, "lm_head": 0, "model.norm": 0, "model.rotary_emb": 0}
    model = ours(checkpoint(MOE), device_map=places | {f"model.layers.{i}": "cpu" if i % 2 else 0 for i in range(4)})
    assert torch.equal(greedy(model, **batch()), greedy(stock(checkpoint(MOE)).cuda(), **batch()))
    assert model.last_backend.kernels == "triton" and "model.layers.1" in model.last_backend.reason


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", FAMILIES)
def test_each_of_two_gpus_replays_its_own_layers(checkpoint, small_buckets, no_grad, name):
    pytest.importorskip("accelerate")
    places = {"model.embed_tokens": 0, "lm_head": 0, "model.norm": 1, "model.rotary_emb": 0}
    places |= {f"model.layers.{i}": i // 2 for i in range(4)}
    split, whole = (ours(checkpoint(name), torch.bfloat16, device_map=where) for where in (places, "cuda"))
    flags = {"output_hidden_states": True, "return_dict_in_generate": True}
    got, wanted = (greedy(model, **batch(), count=2, **flags).hidden_states[1][-1].cpu() for model in (split, whole))
    assert torch.equal(got, wanted)
    ids = tokens(2, 48).cuda()
    torch.testing.assert_close(stepwise_logits(split, ids).cpu(), stepwise_logits(whole, ids).cpu(), atol=0.02, rtol=0)
    recordings = split.model.engine.surveys["model"][1]
    assert split.last_backend == ("triton", "flash", None) and recordings.works
    assert {kind[0].device.index for kind, *_ in recordings.rehearsed} == {0, 1}


def test_a_lora_runs_inside_the_graph(checkpoint, no_grad):
    peft = pytest.importorskip("peft")
    stacks, ids = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], tokens(2, 30).cuda()
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False)
    model = peft.get_peft_model(with_fixed_experts(ours(checkpoint(MOE), torch.bfloat16)), config).eval()
    truth = copy.deepcopy(model).float()(ids.cpu()).logits
    got, recordings = stepwise_logits(model.cuda(), ids), model.get_decoder().engine.surveys["model"][1]
    assert model.last_backend == ("triton", "flash", None) and recordings.works and recordings.rehearsed
    model.set_backend("torch")
    assert_as_precise(got, stepwise_logits(model, ids), truth)


def test_graphs_outlive_each_other(checkpoint, no_grad):
    """From torch 2.13 on, a dying graph frees its stream's cuBLAS workspace. The head uses cuBLAS above 32 rows."""
    model, ids = ours(checkpoint(HYBRID), torch.bfloat16, backend="triton").cuda(), tokens(40, 5).cuda()
    first = greedy(model, ids, 4)
    other = ours(checkpoint(HYBRID), torch.bfloat16, backend="triton").cuda()
    greedy(other, ids, 4)
    del other
    gc.collect()
    torch.cuda.empty_cache()
    filler = torch.ones(1 << 24, device="cuda")
    assert torch.equal(greedy(model, ids, 4), first) and bool((filler == 1).all())


def test_a_drafted_round_waits_only_for_its_draft(checkpoint, no_grad, monkeypatch):
    from exaone_ernie.modeling.generation.speculation import Speculation
    from exaone_ernie.modeling.moe.drafting import HeadDrafter

    model, ids = ours(checkpoint(MOE), torch.bfloat16, backend="triton").cuda(), tokens(1, 1).cuda()
    first = greedy(model, ids, use_mtp=True)
    for name in ("draft", "check"):
        monkeypatch.setattr(Speculation, name, with_waits("error", getattr(Speculation, name)))
    monkeypatch.setattr(HeadDrafter, "choose", with_waits("default", HeadDrafter.choose))
    assert torch.equal(greedy(model, ids, use_mtp=True), first)
