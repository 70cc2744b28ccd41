import itertools
import json
import shutil
import weakref

import pytest
import torch
from mock_hub import hub_fixture, one_thread, refusal, source_fixture  # noqa: F401
from safetensors.torch import save_file
from tiny import ERNIE, FAMILIES, HYBRID, MOE, WINDOW, stored_tensors
from transformers import PreTrainedModel

from exaone_ernie.cli import main
from exaone_ernie.hub_upload import verify as verifying
from exaone_ernie.hub_upload.quantize import quantize
from exaone_ernie.hub_upload.verify import Comparison, verify
from exaone_ernie.modeling.engine import engine

SHORT = {"prompt_tokens": 24, "new_tokens": 8}
pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def plant(monkeypatch):
    """`plant(fault)` calls `fault` on our model once it is loaded. Faults are planted on the plain torch path."""
    monkeypatch.setattr(engine, "kernels_for", lambda device: "left out of this test")
    trace_ours = Comparison.trace_ours

    def planter(fault):
        def faulty(self, model):
            with torch.no_grad():
                fault(model)
            return trace_ours(self, model)

        monkeypatch.setattr(Comparison, "trace_ours", faulty)

    return planter


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_promise_holds_on_the_kernels(checkpoint, tmp_path, capsys, name, dtype):
    arguments = ["--dtype", dtype, "--device", "cpu", "--new-tokens", "8", "--json", str(tmp_path / "report.json")]
    assert main(["verify", str(checkpoint(name)), *arguments]) == 0
    report = json.loads((tmp_path / "report.json").read_bytes())
    rows = [row for row in report["rows"] if row["model"] == "ours"]
    assert all(0 < row["rms_error"] < (1e-4 if dtype == "float32" else 0.2) for row in rows)
    assert report["prompt_tokens"] > WINDOW and f"{rows[1]['kl']:.2e}" in capsys.readouterr().out
    assert [(row["phase"], row["backend"]) for row in rows] == [("prefill", "numba"), ("decode", "numba")]


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.003), ("bfloat16", 1.2)])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_planted_fault_is_caught_at_its_layer(checkpoint, plant, capsys, name, dtype, factor):
    plant(lambda model: model.model.layers[2].post_attention_layernorm.weight.mul_(factor))
    assert refusal(capsys, "verify", checkpoint(name), "--dtype", dtype, "--new-tokens", 8).endswith("at layer 2")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fault_in_cached_decode_alone_is_caught(checkpoint, plant, capsys, dtype):
    def in_decode(module, inputs, output):
        return output * (1.5 if output.shape[:-1].numel() == 1 else 1)

    plant(lambda model: model.model.layers[1].self_attn.v_proj.register_forward_hook(in_decode))
    assert verify(checkpoint(MOE), dtype, **SHORT) == 1
    assert "in decode, first at layer 1\n" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("factor", [1.2, float("nan")])
def test_a_fault_in_the_head_is_caught(checkpoint, plant, capsys, dtype, factor):
    plant(lambda model: model.lm_head.register_forward_hook(lambda module, inputs, output: output * factor))
    assert verify(checkpoint(MOE), dtype, **SHORT) == 1
    assert "first at the output head" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_dropped_router_bias_does_not_pass_for_a_tie(checkpoint, plant, capsys, dtype):
    plant(lambda model: model.model.layers[1].mlp.gate.moe_statics.e_score_correction_bias.zero_())
    assert verify(checkpoint(MOE), dtype, new_tokens=2) == 1
    assert "first at layer 1" in capsys.readouterr().err


def test_a_tie_between_experts_is_no_fault(checkpoint, tmp_path, plant, capsys):
    """Experts 0 and 1 of layer 2 always tie, and a nudge of one rounding step makes us take the other than stock."""
    folder = shutil.copytree(checkpoint(MOE), tmp_path / "tied")
    tensors, mlp = stored_tensors(folder), "model.layers.2.mlp"
    router, bias = tensors[f"{mlp}.gate.weight"], tensors[f"{mlp}.moe_statics.e_score_correction_bias"]
    router[1], bias[:], bias[0, 1] = router[0], 40, torch.tensor(40.0).nextafter(torch.tensor(0.0))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(folder / "model.safetensors")
    plant(lambda model: model.model.layers[2].mlp.gate.moe_statics.e_score_correction_bias[0, 1].add_(8e-6))
    assert verify(folder, "float32", **SHORT) == 0
    assert "Ties between experts" in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(1, 5))
def test_other_experts_by_rounding_raise_no_alarm(checkpoint, plant, seed):
    assert verify(checkpoint(MOE, seed=seed), "bfloat16", new_tokens=16) == 0


@pytest.mark.parametrize(
    ("phase", "positions"), [("decode", range(128, 160, 4)), ("decode", [150]), ("prefill", [77])], ids=str
)
def test_even_one_wrong_position_is_caught_among_experts(checkpoint, plant, capsys, phase, positions):
    fed = itertools.cycle(range(128 + 32))

    def spoil(module, inputs, logits):
        for row in logits.view(-1, logits.shape[-1]):
            if next(fed) in positions:
                row.normal_(generator=torch.Generator().manual_seed(0))

    plant(lambda model: model.lm_head.register_forward_hook(spoil))
    assert verify(checkpoint(MOE), "bfloat16") == 1
    assert f"in {phase}, first at the output head" in capsys.readouterr().err


def test_stock_does_not_follow_a_router_that_shuns_an_expert(checkpoint, plant, capsys):
    """The chosen experts' weights stay right, so a stock that followed blindly would agree."""

    def shun(model):
        router = model.model.layers[2].mlp.gate
        bias = router.moe_statics.e_score_correction_bias
        shunned = bias[0].argsort()[3:4]  # four have a larger bias, so it needs its probability

        def forward(x):
            logits = (x.float() @ router.weight.T).index_fill(1, shunned, -torch.inf)
            chosen = (logits.softmax(-1) + bias).topk(3).indices
            return logits, logits.gather(1, chosen).softmax(-1).to(x.dtype), chosen

        router.forward = forward

    plant(shun)
    assert verify(checkpoint(MOE), "bfloat16", **SHORT) == 1
    assert "first at the router of layer 2" in capsys.readouterr().err


def test_one_model_at_a_time_and_float32_on_disk_where_it_does_not_fit(checkpoint, monkeypatch):
    alive, places, load = [], [], PreTrainedModel.from_pretrained.__func__

    def watched(cls, *args, **kwargs):
        assert not any(reference() is not None for reference in alive)
        result = load(cls, *args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        alive.extend(map(weakref.ref, (model, *model.parameters())))
        places.append(set(getattr(model, "hf_device_map", {}).values()))
        return result

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(watched))
    monkeypatch.setattr(verifying, "available_memory", lambda: 4_500_000)
    assert verify(checkpoint(MOE), "bfloat16", "cpu", **SHORT) == 0
    assert ["disk" in place for place in places] == [False, False, True]


def test_a_hub_model_is_verified_on_text(hub, source, tmp_path):
    hub.add("bob/base", source)
    for model, report in ((source, "folder.json"), ("bob/base", "hub.json")):
        assert verify(model, report_file=tmp_path / report, **SHORT) == 0
    assert (tmp_path / "hub.json").read_text() == (tmp_path / "folder.json").read_text()


def test_mistakes_are_named_before_any_model_is_loaded(checkpoint, tmp_path, capsys):
    assert "context limit" in refusal(capsys, "verify", checkpoint(HYBRID), "--prompt-tokens", 10**7)
    assert "does not exist" in refusal(capsys, "verify", checkpoint(ERNIE), "--json", tmp_path / "absent/report.json")
    quantize(checkpoint(MOE), tmp_path / "packed", bits=8)
    assert "no reference" in refusal(capsys, "verify", tmp_path / "packed", "--dtype", "float32")
