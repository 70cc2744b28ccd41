"""What stock obeys is obeyed, or refused by name."""

import shutil

import pytest
import torch
from mock_hub import edit_json
from safetensors.torch import save_file
from stepping import stepwise_logits
from tiny import (
    ERNIE,
    EXAONE,
    FAMILIES,
    HYBRID,
    MOE,
    assert_exact,
    greedy,
    left_padded,
    ours,
    stock,
    stored_tensors,
    tokens,
)
from torch import nn
from transformers import DynamicCache

from exaone_ernie.hub_upload.build import build

pytestmark = pytest.mark.usefixtures("no_grad", "small_buckets")
IDS = tokens(2, 40)


def test_a_pruned_middle_layer_needs_its_layer_type_removed(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(HYBRID), tmp_path / "pruned")
    tensors = {
        name.replace("layers.3.", "layers.2."): tensor.clone()
        for name, tensor in stored_tensors(checkpoint(HYBRID)).items()
        if "layers.2." not in name
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", num_hidden_layers=3)
    for attempt in (lambda: ours(folder), lambda: build(folder, tmp_path / "out")):
        with pytest.raises(ValueError, match="`layer_types`"):
            attempt()
    edit_json(folder / "config.json", layer_types=["sliding_attention"] * 2 + ["full_attention"])
    assert_exact(ours(folder)(IDS).logits, stock(folder)(IDS).logits)


@pytest.mark.parametrize("kind", ["linear", "yarn", "dynamic"])
@pytest.mark.parametrize("name", [EXAONE, MOE])
def test_scaled_rope_reaches_past_the_trained_length(checkpoint, name, kind):
    folder = checkpoint(name, max_position_embeddings=32, rope_scaling={"rope_type": kind, "factor": 4.0})
    model = ours(folder)
    assert_exact(model(IDS).logits, stock(folder)(IDS).logits)
    assert_exact(stepwise_logits(model, IDS, 29), stepwise_logits(stock(folder), IDS, 29))
    assert torch.equal(greedy(model, IDS[:, :28], 12), greedy(stock(folder), IDS[:, :28], 12))
    assert model.last_backend == ("numba", "numba", None)
    with pytest.raises(ValueError, match="past the context limit of 128"):
        model(tokens(1, 129))


def on_attention(name, value):
    return lambda model: setattr(model.model.layers[1].self_attn, name, value)


EDITS = {
    "scaling": (MOE, on_attention("scaling", 0.02)),
    "negative scaling": (HYBRID, on_attention("scaling", -0.1)),
    "no rope": (HYBRID, on_attention("is_sliding", False)),
    "eps": (HYBRID, lambda m: setattr(m.model.layers[0].self_attn.k_norm, "variance_epsilon", 2.0)),
    "rope scale": (ERNIE, lambda m: setattr(m.model.rotary_emb, "attention_scaling", 1.3)),
    "rope hook": (ERNIE, lambda m: m.model.rotary_emb.register_forward_hook(lambda _, __, out: (out[0], -out[1]))),
    "experts' activation": (MOE, lambda m: setattr(m.model.layers[1].mlp.experts, "act_fn", nn.Tanh())),
    "no shared experts": (MOE, lambda m: setattr(m.model.layers[2].mlp, "shared_experts", None)),
    "window": (HYBRID, lambda m: setattr(m.config, "sliding_window", 5)),
    "layer types": (HYBRID, lambda m: setattr(m.config, "layer_types", ["full_attention"] * 4)),
}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_attribute_edited_after_first_use(checkpoint, edit, attention):
    name, change = EDITS[edit]
    model, peer = (
        ours(checkpoint(name), attn_implementation=attention),
        stock(checkpoint(name), attn_implementation="eager"),
    )
    before = stepwise_logits(model, IDS, 36)
    change(model), change(peer)
    wanted = peer(IDS).logits
    assert (wanted - before).abs().max() > 0.01
    assert_exact(stepwise_logits(model, IDS, 36), wanted)


def test_attention_dropout_and_the_auxiliary_loss_follow_the_modules(checkpoint):
    model, peer = ours(checkpoint(MOE)), stock(checkpoint(MOE))
    for subject in (model, peer):
        subject.router_aux_loss_coef, subject.num_experts_per_tok = 0.7, 1
    torch.testing.assert_close(*(m(IDS, labels=IDS, output_router_logits=True).loss for m in (model, peer)))
    before = model.train()(IDS).logits
    model.model.layers[0].self_attn.attention_dropout = 0.5
    assert (model(IDS).logits - before).abs().max() > 0.1
    assert_exact(model.eval()(IDS).logits, before)


@pytest.mark.parametrize("owner", ["config", "module"])
def test_attention_that_is_no_longer_causal_is_refused(checkpoint, owner):
    model = ours(checkpoint(ERNIE))
    greedy(model, IDS, 3)
    (model.config if owner == "config" else model.model.layers[2].self_attn).is_causal = False
    with pytest.raises(ValueError, match="is_causal"):
        greedy(model, IDS, 3)


@pytest.mark.parametrize("tidied", ["nothing", "config", "config and indices"])
@pytest.mark.parametrize("order", [(0, 2, 3), (1, 2, 3), (0, 1, 1, 2, 3)], ids=str)
@pytest.mark.parametrize("name", [HYBRID, ERNIE])
def test_layers_removed_or_repeated_in_memory(checkpoint, name, order, tidied):
    def rearranged(model, tidied):
        model.model.layers = nn.ModuleList(model.model.layers[i] for i in order)
        if tidied != "nothing" or len(order) > 4:
            model.config.num_hidden_layers = len(order)
        if tidied != "nothing" and name == HYBRID:
            model.config.layer_types = [model.config.layer_types[i] for i in order]
        for index, layer in enumerate(model.model.layers if tidied == "config and indices" else ()):
            layer.self_attn.layer_idx = index
        return model

    model, wanted = (
        rearranged(ours(checkpoint(name)), tidied),
        rearranged(stock(checkpoint(name)), "config")(IDS, use_cache=False).logits,
    )
    assert_exact(stepwise_logits(model, IDS, 35), wanted)
    with torch.enable_grad():  # which keeps the cache in stock's layout
        cache = model(IDS[:, :35]).past_key_values
        assert_exact(model(IDS[:, 35:], past_key_values=cache).logits, wanted[:, 35:])


POSITIONS = {
    "halved": torch.arange(40) * 0.5,
    "grouped": torch.arange(40) // 4,
    "offset": torch.arange(40) + 100,
    "negative": torch.arange(40) - 60,
    "past int32": torch.arange(40) * 2**27,
}


@pytest.mark.parametrize("setup", ["own", "stock's", "eager"])
@pytest.mark.parametrize("kind", POSITIONS)
def test_unusual_positions(checkpoint, kind, setup):
    model, peer = (
        ours(checkpoint(ERNIE), attn_implementation="eager" if setup == "eager" else None),
        stock(checkpoint(ERNIE)),
    )
    positions, cache, logits = POSITIONS[kind][None], DynamicCache(), []
    for part in (slice(30), slice(30, 31), slice(31, 40)):
        logits.append(model(IDS[:, part], position_ids=positions[:, part], past_key_values=cache).logits)
        assert setup != "stock's" or cache.layers
    assert_exact(torch.cat(logits, 1), peer(IDS, position_ids=positions).logits)
    assert torch.equal(*(greedy(m, IDS, 4, position_ids=positions) for m in (model, peer)))


def test_without_positions_a_cached_call_counts_tokens_as_stock_does(checkpoint):
    def second(model):
        cache = model(IDS[:, :9], position_ids=torch.arange(50, 59)[None]).past_key_values
        return model(IDS[:, 9:], past_key_values=cache).logits

    assert_exact(second(ours(checkpoint(ERNIE))), second(stock(checkpoint(ERNIE))))


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_torchs_default_dtype_changes_nothing(checkpoint, name, default):
    batch, options = (
        left_padded([tokens(20), tokens(7, seed=1)]),
        {"do_sample": True, "top_p": 0.9, "use_mtp": name == MOE},
    )

    def results():
        model = ours(folder)
        torch.manual_seed(0)
        return greedy(model, **batch, count=6, **options), model(IDS, labels=IDS).loss, model.last_backend

    folder = checkpoint(name)
    wanted = results()
    torch.set_default_dtype(default)
    try:
        got = results()
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(got[0], wanted[0]) and got[1:] == wanted[1:]


@pytest.mark.parametrize("settings", [{"output_hidden_states": [0, -1, 9]}, {"output_hidden_states": True}], ids=str)
def test_hidden_states_as_the_config_wants_them(checkpoint, settings):
    pytest.importorskip("transformers", minversion="5.27")
    folder = checkpoint(ERNIE, tie_last_hidden_states=False)
    got, wanted = (load(folder)(IDS, **settings).hidden_states for load in (ours, stock))
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_rotary_emb_and_can_record_outputs_as_in_stock(checkpoint, name, dtype):
    model, peer = ours(checkpoint(name), dtype), stock(checkpoint(name), dtype)
    x, positions = torch.zeros(2, 5, 128, dtype=dtype), torch.arange(10).view(2, 5) * 99
    torch.testing.assert_close(
        model.model.rotary_emb(x, positions), peer.model.rotary_emb(x, positions), rtol=0, atol=0
    )
    for ours_, stocks in ((model, peer), (model.model, peer.model)):
        assert ours_.can_record_outputs.keys() == stocks.can_record_outputs.keys()
    assert isinstance(model.model.layers[0], model.can_record_outputs["hidden_states"])
