"""An unmerged LoRA runs on the kernels, inside the recorded step, and gives PEFT's own result."""

from itertools import count
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from stepping import assert_as_precise, stepwise_logits, with_fixed_experts
from tiny import ERNIE, HYBRID, MOE, assert_exact, assert_recorded, greedy, left_padded, ours, stock, tokens

from exaone_ernie.modeling.generation import rough_drafter
from exaone_ernie.modeling.generation.controller import Controller

pytestmark = pytest.mark.usefixtures("no_grad")
IDS, BATCH = tokens(2, 24), left_padded([tokens(21), tokens(5, seed=1)])
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CASES = {
    "dense": (HYBRID, False, {"target_modules": "all-linear", "rank_pattern": {"k_proj": 7}}),
    "head": (ERNIE, False, {"target_modules": ["v_proj", "lm_head"], "use_rslora": True}),
    "stacks": (MOE, False, {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    "stacks and routers": (MOE, False, {"target_modules": "all-linear"}),
    "one stack": (MOE, False, {"target_modules": [], "target_parameters": STACKS[:1]}),
    "expert modules": (MOE, True, {"target_modules": "all-linear"}),
    "one expert": (MOE, True, {"target_modules": ["experts.3.down_proj"]}),
}


def lora(**settings):
    return LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **settings)


def adapted(model, **settings):
    torch.manual_seed(0)
    return get_peft_model(model, lora(**settings)).eval()


def pair(checkpoint, case):
    name, is_listed, settings = CASES[case]
    models = [ours(checkpoint(name), backend=backend) for backend in ("auto", "torch")]
    for model in models if is_listed else ():
        model.unstack_experts()
    return [adapted(model, **settings) for model in models]


@pytest.mark.parametrize("case", CASES)
def test_it_gives_pefts_logits_and_follows_disable_adapter(checkpoint, case):
    model, peer = pair(checkpoint, case)
    wanted = peer(IDS).logits
    assert_exact(stepwise_logits(model, IDS, 18), wanted)
    assert torch.equal(greedy(model.get_base_model(), **BATCH), greedy(peer.get_base_model(), **BATCH))
    assert_recorded(model)
    with model.disable_adapter(), peer.disable_adapter():
        bare = peer(IDS).logits
        assert_exact(stepwise_logits(model, IDS, 18), bare)
        assert_recorded(model)
    assert (bare - wanted).abs().max() > 0.01
    assert_exact(stepwise_logits(model, IDS, 18), wanted)


def train_a_step(model):
    with torch.enable_grad():
        model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


def second_adapter(model, active):
    torch.manual_seed(1)
    model.add_adapter("second", lora(target_modules=["q_proj", "down_proj"]))
    model.base_model.set_adapter(active)


def first_layer(model):
    return model.get_base_model().model.layers[0].self_attn.q_proj


CHANGES = {
    "optimiser": (train_a_step, None),
    "set_adapter": (lambda m: second_adapter(m, "second"), None),
    "two at once": (lambda m: second_adapter(m, ["default", "second"]), None),
    "scale": (lambda m: first_layer(m).set_scale("default", 4), None),
    "merge, then edit": (lambda m: (m.merge_adapter(), first_layer(m).weight.neg_()), None),
    "new data": (lambda m: setattr(w := first_layer(m).lora_B.default.weight, "data", w.data * -3), None),
    "hook": (lambda m: first_layer(m).lora_A.default.register_forward_hook(lambda *a: -a[2]), "is hooked"),
    "dropout": (lambda m: first_layer(m).lora_dropout.update({"default": torch.nn.Dropout(1.0)}), "with dropout"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_follows_changes_between_calls(checkpoint, change):
    model, peer = pair(checkpoint, "dense")
    (apply, reason), before = CHANGES[change], stepwise_logits(model, IDS, 18)
    apply(model), apply(peer)
    after = stepwise_logits(model, IDS, 18)
    assert_exact(after, peer(IDS).logits)
    assert (after - before).abs().max() > 0.01
    if reason:
        assert model.last_backend.reason.endswith(reason)
    else:
        assert_recorded(model)


@pytest.mark.parametrize("route", ["criterion", "streamer"])
def test_a_callback_that_switches_the_adapter_acts_from_the_next_token(checkpoint, route):
    def switched(model):
        calls = count()

        def switch(*_, **__):
            if next(calls) == 3:
                model.base_model.disable_adapter_layers()
            return torch.tensor([False])

        streamer = SimpleNamespace(put=switch, end=list)
        options = {"stopping_criteria": [switch]} if route == "criterion" else {"streamer": streamer}
        return greedy(model.get_base_model(), IDS[:1], **options)

    models = [adapted(load(checkpoint(ERNIE)), target_modules="all-linear") for load in (ours, stock)]
    steady = greedy(models[0].get_base_model(), IDS[:1])
    got, wanted = map(switched, models)
    assert torch.equal(got, wanted) and not torch.equal(got, steady)


def test_a_finished_rows_keys_are_those_of_the_adapter_that_was_on(checkpoint):
    keys = []
    for load in (ours, stock):
        model = adapted(load(checkpoint(ERNIE)), target_modules="all-linear")
        end = int(greedy(model.get_base_model(), **BATCH)[0, -20])
        out = greedy(model.get_base_model(), **BATCH, eos_token_id=end, return_dict_in_generate=True)
        with model.disable_adapter():
            keys.append(out.past_key_values.layers[-1].keys[0])
    assert out.sequences[0, -3] == 0
    assert_exact(*keys)


def test_adapters_of_two_dtypes_slow_only_their_layers(checkpoint, said):
    model, peer = pair(checkpoint, "dense")
    for wrapper in (model, peer):
        second_adapter(wrapper, ["default", "second"])
        for table in (first_layer(wrapper).lora_A, first_layer(wrapper).lora_B):
            table.second.half()
    torch.testing.assert_close(model(IDS).logits, peer(IDS).logits, atol=0.02, rtol=0)  # float16's rounding
    assert model.last_backend.kernels == "numba" and len(said) == 1 and "layers.0.self_attn.q_proj" in said[0]


def test_dora_is_left_to_peft_and_says_what_to_do(checkpoint, said):
    settings = {"target_modules": ["layers.1.mlp.up_proj"], "use_dora": True}
    model, peer = (adapted(load(checkpoint(ERNIE)), **settings) for load in (ours, stock))
    assert_exact(stepwise_logits(model, IDS), peer(IDS).logits)
    assert len(said) == 1 and "layers.1.mlp.up_proj" in said[0] and "merge_and_unload" in said[0]


@pytest.mark.parametrize("case", ["dense", "stacks"])
def test_in_bfloat16_it_errs_no_more_than_stock(checkpoint, case):
    name, _, settings = CASES[case]
    loads = (ours, torch.bfloat16), (stock, torch.bfloat16), (stock, torch.float32)
    models = [adapted(with_fixed_experts(load(checkpoint(name), dtype)), **settings) for load, dtype in loads]
    adapter = {key: value for key, value in models[2].state_dict().items() if "lora_" in key}
    for model in models:
        model.load_state_dict(adapter, strict=False)
    assert_as_precise(*(stepwise_logits(model, IDS) for model in models))


def test_drafts_use_the_adapter_and_their_copy_outlives_disabling_it(checkpoint, monkeypatch):
    monkeypatch.setattr(rough_drafter, "SECONDS_TO_REPAY", 0)
    monkeypatch.setattr(
        Controller, "best_length", lambda _, drafter, made, coming: (len(made or coming), min(len(made or coming), 1))
    )
    monkeypatch.setattr("exaone_ernie.modeling.generation.drafters.SuffixDrafter.outlook", lambda *_: [])
    monkeypatch.setattr(rough_drafter.RoughCopy, "__init__", made_at_once(rough_drafter.RoughCopy.__init__))
    wrapper = adapted(ours(checkpoint(HYBRID)), target_modules="all-linear")
    model, flags = wrapper.get_base_model(), {"output_logits": True, "return_dict_in_generate": True}
    drafted, experience = greedy(model, IDS[:1], 40, **flags), model.model.engine.experience
    assert model.last_backend.tokens_per_pass > 1.3
    with wrapper.disable_adapter():
        greedy(model, IDS[:1], 5)
    assert model.model.engine.experience is experience
    model.set_drafts(False)
    assert torch.equal(torch.stack(drafted.logits), torch.stack(greedy(model, IDS[:1], 40, **flags).logits))


def made_at_once(init):
    return lambda self, *args: init(self, *args) or self.grow(1e9)
