"""The fast path never changes meaning, and steps down in the open."""

import copy
import functools
import gc
import inspect
import sys
import weakref

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from stepping import stepwise_logits
from tiny import ERNIE, FAMILIES, HYBRID, MOE, assert_exact, greedy, left_padded, ours, stock, tokens
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from exaone_ernie.modeling.ops.cpu.ops import CpuOps

pytestmark = pytest.mark.usefixtures("no_grad")
BATCH = left_padded([tokens(14), tokens(5, seed=1)])


class SteerLastToken(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        out = self.inner(x)
        out[:, -1] += 1
        return out


def patch_forward(module):
    original = module.forward
    module.forward = lambda x: 2 * original(x)


def hold_as_buffer(model):
    linear = model.model.layers[0].mlp.down_proj
    weight = linear.weight.detach()
    del linear.weight
    linear.register_buffer("weight", weight)
    greedy(model, **BATCH)
    linear.weight = weight * -3


class Negated(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, hidden_states, **kwargs):
        return -self.layer(hidden_states, **kwargs)


def plain_linear():
    linear = nn.Linear(128, 128, bias=False)
    nn.init.eye_(linear.weight)
    return linear


def swap_data(weight):
    weight.data = weight.data.flip(0)


EDITS = {
    "hook": lambda m: m.model.layers[1].register_forward_hook(
        lambda _, args, out: out + torch.arange(len(out))[:, None, None]
    ),
    "pre-hook": lambda m: m.model.layers[2].self_attn.o_proj.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "head hook": lambda m: m.lm_head.register_forward_hook(lambda _, args, out: out.roll(1, -1)),
    "embedding hook": lambda m: m.model.embed_tokens.register_forward_hook(lambda _, args, out: -out),
    "model hook": lambda m: m.register_forward_hook(lambda _, args, out: setattr(out, "logits", -out.logits)),
    "wrapper": lambda m: setattr(m.model.layers[0], "mlp", SteerLastToken(m.model.layers[0].mlp)),
    "patched forward": lambda m: patch_forward(m.model.layers[0].mlp.down_proj),
    "activation": lambda m: setattr(m.model.layers[0].mlp, "act_fn", nn.Tanh()),
    "edit in place": lambda m: m.model.layers[1].mlp.experts.down_proj.mul_(3),
    "new data": lambda m: swap_data(m.model.layers[1].self_attn.v_proj.weight),
    "new parameter": lambda m: setattr(m.model.norm, "weight", nn.Parameter(-m.model.norm.weight)),
    "transposed storage": lambda m: setattr(
        p := m.model.layers[0].mlp.up_proj, "weight", nn.Parameter(-p.weight.T.contiguous().T)
    ),
    "a neighbour's forward": lambda m: setattr(
        m.model.layers[1].self_attn.o_proj, "forward", m.model.layers[0].self_attn.o_proj.forward
    ),
    "buffer": hold_as_buffer,
    "a linear layer for an mlp": lambda m: setattr(m.model.layers[0], "mlp", plain_linear()),
    "layer wrapper": lambda m: m.model.layers.__setitem__(1, Negated(m.model.layers[1])),
    "layer pre-hook": lambda m: m.model.layers[1].register_forward_pre_hook(lambda _, args: (-args[0],)),
    "embedding in a sequence": lambda m: setattr(
        m.model, "embed_tokens", nn.Sequential(m.model.embed_tokens, nn.Dropout(1.0))
    ),
    "top k": lambda m: setattr(m.model.layers[1].mlp.gate, "top_k", 1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_after_first_use_take_effect_as_in_stock(checkpoint, edit):
    model, peer = ours(checkpoint(MOE)), stock(checkpoint(MOE))
    before = greedy(model, **BATCH)
    EDITS[edit](model), EDITS[edit](peer)
    after = greedy(model, **BATCH)
    assert torch.equal(after, greedy(peer, **BATCH)) and not torch.equal(after, before)


def test_a_hook_on_a_head_norm_sees_heads_before_tokens(checkpoint):
    model, peer, ids = ours(checkpoint(HYBRID)), stock(checkpoint(HYBRID)), tokens(2, 9)
    for subject in (model, peer):
        norm = subject.model.layers[1].self_attn.q_norm
        norm.register_forward_hook(lambda _, args, out: out.index_fill(1, torch.tensor(0), 0))
    assert_exact(model(ids).logits, peer(ids).logits)


@pytest.mark.parametrize("path", ["", "model.layers.1"])
@pytest.mark.parametrize("is_outermost", [True, False])
def test_a_patch_on_a_module_that_accelerate_placed(checkpoint, path, is_outermost):
    def steer(module):
        @functools.wraps(original := module.forward)
        def forward(*args, **kwargs):
            out = original(*args, **kwargs)
            getattr(out, "logits", out)[:, -1, 5] += 100
            return out

        module.forward = forward

    def place(module):
        add_hook_to_module(module, ModelHook())

    model, peer = ours(checkpoint(ERNIE)), stock(checkpoint(ERNIE))
    for subject in (model, peer):
        for change in (place, steer) if is_outermost else (steer, place):
            change(subject.get_submodule(path))
    assert torch.equal(greedy(model, **BATCH, count=5), greedy(peer, **BATCH, count=5))


@pytest.mark.parametrize("part", ["layer", "mlp"])
def test_a_part_that_the_user_compiled(checkpoint, part):
    model, graphs = ours(checkpoint(ERNIE)), []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph}
    greedy(model, **BATCH, count=2)
    if part == "layer":
        model.model.layers[1] = torch.compile(model.model.layers[1], **options)
    else:
        model.model.layers[1].mlp.compile(**options)
    assert torch.equal(greedy(model, **BATCH, count=2), greedy(stock(checkpoint(ERNIE)), **BATCH, count=2))
    assert graphs


def test_forward_mode_gradients_need_no_grad_mode(checkpoint):
    x, tangents = torch.randn(1, 5, 128, generator=torch.Generator().manual_seed(0)), []
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        for model in (ours(checkpoint(ERNIE)), stock(checkpoint(ERNIE))):
            logits = model(inputs_embeds=forward_ad.make_dual(x, x.flip(1)), use_cache=False).logits
            tangents.append(forward_ad.unpack_dual(logits).tangent)
    assert_exact(*tangents)


def test_a_patched_class_and_a_global_hook_take_effect(checkpoint, monkeypatch):
    model, ids = ours(checkpoint(ERNIE)), tokens(1, 6)
    before, calls = model(ids).logits, []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(type(module))):
        model(ids)
    assert calls.count(nn.Linear) == 4 * 7 + 1
    monkeypatch.setattr(type(model.model.norm), "forward", lambda self, x: x)
    assert not torch.allclose(model(ids).logits, before, atol=0.1)


def test_the_fast_path_returns_when_a_hook_goes_and_says_why_once(checkpoint, said):
    model = ours(checkpoint(ERNIE))
    with model.model.norm.register_forward_hook(lambda *_: None):
        greedy(model, **BATCH)
        assert model.last_backend == ("numba", "numba", "model.norm is hooked")
    greedy(model, **BATCH)
    assert model.last_backend == ("numba", "numba", None) and len(said) == 1


def test_a_forced_backend_that_cannot_run_raises(checkpoint):
    with pytest.raises(RuntimeError, match="triton backend was requested"):
        ours(checkpoint(ERNIE), backend="triton")(tokens(1, 3))
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        ours(checkpoint(ERNIE), attn_implementation="flash_attention_2")(tokens(1, 3))
    with pytest.raises(ValueError, match="backend must be one of"):
        ours(checkpoint(ERNIE), backend="fast")


@pytest.mark.parametrize("fault", ["wrong", "crash"])
def test_kernels_that_fail_their_check_are_not_used(checkpoint, monkeypatch, said, fault):
    swiglu = CpuOps.swiglu
    monkeypatch.setattr(CpuOps, "swiglu", lambda *args: swiglu(*args) * 1.01 if fault == "wrong" else 1 / 0)
    model = ours(checkpoint(MOE))
    assert torch.equal(greedy(model, **BATCH), greedy(stock(checkpoint(MOE)), **BATCH))
    assert model.last_backend.kernels == "torch"
    assert len(said) == 1 and ("swiglu differs" if fault == "wrong" else "ZeroDivisionError") in said[0]


def test_casting_frees_the_old_weights_and_copies_are_independent(checkpoint):
    model, ids = ours(checkpoint(MOE)), tokens(1, 12)
    logits = stepwise_logits(model, ids)
    twin = copy.deepcopy(model)
    old = weakref.ref(model.model.layers[1].mlp.experts.down_proj.untyped_storage())
    model.bfloat16()
    gc.collect()
    assert old() is None
    assert torch.equal(stepwise_logits(twin, ids), logits)


@pytest.mark.parametrize("name", FAMILIES)
def test_disk_offload_in_an_uneven_split(checkpoint, tmp_path, name):
    device_map = {"model.embed_tokens": "cpu", "lm_head": "cpu", "model.norm": "disk", "model.rotary_emb": "cpu"}
    device_map |= {f"model.layers.{i}": place for i, place in enumerate(["cpu", "disk", "disk", "cpu"])}
    model = ours(checkpoint(name), device_map=device_map, offload_folder=tmp_path)  # as written for stock
    assert model.model.layers[1].self_attn.q_proj.weight.is_meta
    assert torch.equal(greedy(model, **BATCH), greedy(stock(checkpoint(name)), **BATCH))
    if name == MOE:
        assert torch.equal(greedy(model, **BATCH, use_mtp=True), greedy(model, **BATCH))


@pytest.mark.parametrize("name", FAMILIES)
def test_automatic_device_map_under_a_memory_limit(checkpoint, tmp_path, name):
    model = ours(checkpoint(name), device_map="auto", max_memory={"cpu": "2MB"}, offload_folder=tmp_path)
    assert set(model.hf_device_map.values()) == {"cpu", "disk"}
    assert torch.equal(greedy(model, **BATCH), greedy(stock(checkpoint(name)), **BATCH))


@pytest.mark.parametrize("name", [HYBRID, ERNIE])
def test_torch_compile_traces_the_plain_path_whole(checkpoint, name):
    model, real = ours(checkpoint(name)), BATCH["attention_mask"].bool()
    logits = torch.compile(model, backend="eager", fullgraph=True)(**BATCH, use_cache=False).logits
    assert_exact(logits[real], model(**BATCH).logits[real])


def test_generate_compiles_a_static_cache_when_asked(checkpoint):
    from transformers import CompileConfig

    config = CompileConfig(backend="eager", mode=None, fullgraph=True)
    config._compile_all_devices = True
    got = greedy(ours(checkpoint(ERNIE)), **BATCH, cache_implementation="static", compile_config=config)
    assert torch.equal(got, greedy(stock(checkpoint(ERNIE)), **BATCH))


def test_float64_and_registered_attention_functions(checkpoint):
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    calls, ids = [], tokens(1, 30)
    AttentionInterface.register(
        "spy", lambda *args, **kwargs: calls.append(1) or sdpa_attention_forward(*args, **kwargs)
    )
    wanted = stock(checkpoint(HYBRID))(ids).logits
    assert_exact(ours(checkpoint(HYBRID), attn_implementation="spy")(ids).logits, wanted)
    assert_exact(stepwise_logits(ours(checkpoint(HYBRID), torch.float64), ids), wanted)
    assert len(calls) == 4


@pytest.mark.parametrize("name", FAMILIES)
def test_the_layers_own_forward_is_what_runs_on_the_kernels(checkpoint, name):
    model, steps = ours(checkpoint(name), drafts=False), []
    forward = inspect.unwrap(type(model.model.layers[0]).forward).__code__

    def watch(frame, event, _):
        if event == "call" and frame.f_code is forward:
            steps.append(frame.f_locals["step"])

    sys.setprofile(watch)  # unlike a hook or a patch, this is invisible to the model
    try:
        answer = greedy(model, tokens(1, 9), 30)
    finally:
        sys.setprofile(None)
    assert torch.equal(answer, greedy(stock(checkpoint(name)), tokens(1, 9), 30))
    assert model.last_backend == ("numba", "numba", None)
    # The prefill; then one decode step, which is run once and recorded once for all the others.
    assert [step.kernels.ops.recorder.recording for step in steps] == [False] * 8 + [True] * 4


@pytest.mark.parametrize(
    ("name", "path", "called"),
    [
        (ERNIE, "layers.1", []),
        (ERNIE, "layers.1.mlp", []),
        (ERNIE, "layers.1.self_attn.k_proj", ["layers.1.self_attn.k_proj"]),
        (HYBRID, "layers.2.mlp.up_proj", ["layers.2.mlp.up_proj"]),
        (MOE, "layers.1.mlp.gate", ["layers.1.mlp.gate"]),
    ],
)
def test_a_hook_takes_only_its_own_module_off_the_kernels(checkpoint, monkeypatch, name, path, called):
    model, weights, linear = ours(checkpoint(name)), set(), nn.functional.linear
    model.model.get_submodule(path).register_forward_hook(lambda *_: None)
    assert torch.equal(greedy(model, **BATCH), greedy(stock(checkpoint(name)), **BATCH))
    monkeypatch.setattr(nn.functional, "linear", lambda x, w, *rest: weights.add(w.data_ptr()) or linear(x, w, *rest))
    greedy(model, **BATCH)
    assert weights == {model.model.get_submodule(module).weight.data_ptr() for module in called}
    assert model.last_backend == ("numba", "numba", f"model.{path} is hooked")


@pytest.mark.parametrize("name", FAMILIES)
def test_any_one_module_may_be_hooked(checkpoint, name):
    model, peer, ids = ours(checkpoint(name)), stock(checkpoint(name)), tokens(2, 20)

    def scaled(module, args, out):
        if isinstance(out, tuple):
            return (*out[:-2], out[-2] * 1.5, out[-1])
        return out.mul_(1.5)  # in place, which must reach the residual stream if that is what it holds

    for path, _ in model.model.layers[3].named_modules(prefix="model.layers.3"):
        if path.endswith(("moe_statics", "experts.act_fn")):
            continue
        with (
            model.get_submodule(path).register_forward_hook(scaled),
            peer.get_submodule(path).register_forward_hook(scaled),
        ):
            assert_exact(stepwise_logits(model, ids, 18), peer(ids).logits)


def test_a_hook_that_swaps_weights_in_the_middle_of_a_pass(checkpoint):
    model, peer, ids = ours(checkpoint(ERNIE)), stock(checkpoint(ERNIE)), tokens(1, 9)
    for subject in (model, peer):
        weight = subject.model.layers[2].mlp.up_proj.weight
        subject.model.layers[1].register_forward_hook(lambda *_, weight=weight: swap_data(weight))
    for _ in range(2):
        assert_exact(model(ids).logits, peer(ids).logits)


def test_hidden_states_and_router_logits_come_out_of_recorded_steps(checkpoint):
    model, peer, ids = ours(checkpoint(MOE)), stock(checkpoint(MOE)), tokens(2, 12)
    flags = {"output_hidden_states": True, "output_router_logits": True}
    caches = [subject(ids[:, :9]).past_key_values for subject in (model, peer)]
    steps = [
        [subject(token, past_key_values=cache, **flags) for token in ids[:, 9:].split(1, 1)]
        for subject, cache in zip((model, peer), caches)
    ]
    for got, wanted in zip(*steps):
        for key in ("hidden_states", "router_logits"):
            torch.testing.assert_close(got[key], wanted[key], atol=2e-4, rtol=0)
    assert model.last_backend == ("numba", "numba", None)
