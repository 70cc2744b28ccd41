"""The promise of exactness, and proof that these tests would notice it being broken."""

import json

import pytest
import torch
from reference import reference_logits
from stepping import assert_as_precise, stepwise_logits, with_fixed_experts
from tiny import ALL_SIX, ERNIE, EXAONE, FAMILIES, HYBRID, MOE, WINDOW, assert_exact, greedy, ours, stock, tokens
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoTokenizer

from exaone_ernie.hub_upload import stand_in as stand_in_module
from exaone_ernie.hub_upload.families import causal_lm_class, parse_config
from exaone_ernie.hub_upload.random_weights import published_config
from exaone_ernie.modeling.moe.router import Router

pytestmark = pytest.mark.usefixtures("no_grad")
BACKENDS = ["numba", "torch"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ALL_SIX)
def test_float32_equals_stock_and_the_reference(checkpoint, small_buckets, name, backend):
    folder, ids = checkpoint(name), tokens(2, 3 * WINDOW)
    model, peer = ours(folder, backend=backend), stock(folder)
    for got in (model(ids).logits, model(ids, use_cache=False).logits, stepwise_logits(model, ids)):
        assert model.last_backend.kernels == backend
        assert_exact(got, peer(ids).logits)
        assert_exact(got[0], torch.from_numpy(reference_logits(folder, ids[0].numpy())).float())
    assert torch.equal(greedy(model, ids), greedy(peer, ids))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", FAMILIES)
def test_narrow_dtypes_err_no_more_than_stock(checkpoint, name, dtype, backend):
    folder, ids = checkpoint(name), tokens(4, 3 * WINDOW)
    models = ours(folder, dtype, backend=backend), stock(folder, dtype), stock(folder)
    model, peer, wide = map(with_fixed_experts, models)
    truth = wide(ids).logits
    assert_as_precise(model(ids).logits, peer(ids).logits, truth, prompt=ids.shape[1])
    assert_as_precise(stepwise_logits(model, ids), stepwise_logits(peer, ids), truth)


def drop_bias(model, monkeypatch):
    for module in model.modules():
        if isinstance(module, Router):
            module.moe_statics.e_score_correction_bias.zero_()


def mix_with_bias(model, monkeypatch):
    def faulty(logits, scores_of, k, floor):
        weights, chosen = scores_of(logits.softmax(-1)).topk(k)
        return weights / weights.sum(-1, keepdim=True), chosen

    for module in ("moe.router", "ops.cpu.experts", "ops.experts"):
        monkeypatch.setattr(f"exaone_ernie.modeling.{module}.chosen_experts", faulty)


def widen_window(model, monkeypatch):
    model.config.sliding_window += 1


def rotate_global_layer(model, monkeypatch):
    model.model.layers[3].self_attn.is_sliding = True


def swap_pairing(model, monkeypatch):
    attention = model.model.layers[0].self_attn
    monkeypatch.setattr(type(attention), "rope", {"halves": "adjacent", "adjacent": "halves"}[attention.rope])
    model.model.engine.surveys.clear()  # a recorded step does not look at the class again


def drop_rope_scaling(model, monkeypatch):
    model.model.rotary_emb.inv_freq.copy_(1e6 ** -(torch.arange(32) / 32))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        (MOE, drop_bias),
        (MOE, mix_with_bias),
        (HYBRID, widen_window),
        (HYBRID, rotate_global_layer),
        (EXAONE, swap_pairing),
        (ERNIE, swap_pairing),
        (EXAONE, drop_rope_scaling),
    ],
)
def test_a_planted_fault_is_noticed(checkpoint, monkeypatch, name, fault, backend):
    folder, ids = checkpoint(name), tokens(1, 3 * WINDOW)
    model, truth = ours(folder, backend=backend), torch.from_numpy(reference_logits(folder, ids[0].numpy())).float()
    assert_exact(stepwise_logits(model, ids)[0], truth)
    fault(model, monkeypatch)
    faulty = stepwise_logits(model, ids)[0]
    with pytest.raises(AssertionError, match="not close"):
        assert_exact(faulty, truth)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (MOE, {"moe_norm_min": 0.9}),
        (MOE, {"moe_layer_interval": 2}),
        (MOE, {"moe_layer_end_index": 2, "moe_num_shared_experts": 1}),
        (ERNIE, {"use_bias": True}),
        (MOE, {"use_bias": True}),
        (ERNIE, {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}),
        (HYBRID, {"sliding_window": 2}),
    ],
)
def test_other_settings_equal_stock(checkpoint, name, settings):
    folder, ids = checkpoint(name, **settings), tokens(2, 30)
    assert_exact(stepwise_logits(ours(folder), ids), stock(folder)(ids).logits)


@pytest.mark.parametrize("name", FAMILIES)
def test_hidden_states_attentions_and_router_logits_equal_stock(checkpoint, name):
    folder, ids = checkpoint(name), tokens(2, 30)
    flags = {"output_hidden_states": True, "output_attentions": True}
    flags |= {"output_router_logits": True} if name == MOE else {}
    wanted = stock(folder, attn_implementation="eager")(ids, labels=ids, **flags)
    got = ours(folder, attn_implementation="eager")(ids, labels=ids, **flags)
    assert all(map(torch.equal, ours(folder)(ids, output_attentions=True).attentions, got.attentions))
    assert len(ours(folder)(ids, output_attentions=True).attentions) == 4
    assert list(got) == list(wanted)
    for key in set(wanted) - {"cache", "past_key_values"}:
        torch.testing.assert_close(got[key], wanted[key], atol=2e-4, rtol=0)
    model = ours(folder, backend="numba")
    torch.testing.assert_close(
        model(ids, output_hidden_states=True).hidden_states, wanted.hidden_states, atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", FAMILIES)
def test_casting_equals_loading_in_that_dtype(checkpoint, name, dtype):
    folder, ids = checkpoint(name), tokens(1, 40)
    loaded = ours(folder, dtype)
    for cast in (ours(folder).to(dtype), ours(folder).half() if dtype == torch.float16 else ours(folder).bfloat16()):
        assert torch.equal(cast(ids).logits, loaded(ids).logits)
        assert cast.model.rotary_emb.inv_freq.dtype == torch.float32
        assert all(p.dtype == torch.float32 for n, p in cast.named_parameters() if ".mlp.gate." in n)


@pytest.mark.parametrize("pattern", ["LLLG", 4])
def test_a_pattern_without_layer_types_loads(checkpoint, pattern):
    folder = checkpoint(HYBRID, layer_types=None, sliding_window_pattern=pattern)
    assert_exact(ours(folder)(tokens(1, 40)).logits, stock(checkpoint(HYBRID))(tokens(1, 40)).logits)


@pytest.mark.parametrize("name", ALL_SIX)
def test_published_configs_build_stocks_weights(name):
    settings = published_config(name)
    with torch.device("meta"):
        model = causal_lm_class(settings)(parse_config(settings))
        peer = AutoModelForCausalLM.from_config(
            CONFIG_MAPPING[model.config.model_type].from_dict(json.loads(json.dumps(settings)))
        )
    assert type(peer).__module__.startswith("transformers.")
    shapes = {key: weight.shape for key, weight in model.state_dict().items() if ".mtp." not in key}
    assert shapes == {key: weight.shape for key, weight in peer.state_dict().items()}


def test_float16_overflow_is_named(checkpoint):
    model = ours(checkpoint(ERNIE), torch.float16)
    prompt = tokens(1, 5)
    second_token = greedy(model, prompt, 1)[0, -1]
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.model.embed_tokens.weight[second_token] = float("inf")
    for do_sample in (False, True):
        with pytest.raises(FloatingPointError, match="float16 overflow"):
            greedy(model, prompt, do_sample=do_sample, top_k=1)
    model.model.layers[1].mlp.up_proj.weight.mul_(60000)
    for backend in BACKENDS:
        model.set_backend(backend)
        with pytest.raises(FloatingPointError, match="float16 overflow"):
            model(prompt)


def test_the_stand_in_gives_smollm2s_own_tokens(stand_in):
    messages = [{"role": "user", "content": "Name three rivers."}]
    tokenizer = AutoTokenizer.from_pretrained(stand_in)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    model, original = (
        ours(stand_in),
        AutoModelForCausalLM.from_pretrained(stand_in_module.SOURCE.format("135M"), dtype=torch.float32),
    )
    assert torch.equal(greedy(model, ids), greedy(original, ids))
    assert model.last_backend.kernels == "numba"
