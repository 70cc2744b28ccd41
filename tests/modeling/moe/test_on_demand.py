"""Routed experts that stay in the checkpoint's files."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from tiny import BIG_MOE, ERNIE, MOE, assert_exact, assert_same_tensors, greedy, ours, stock, stored_tensors, tokens
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from exaone_ernie.hub_upload.build import build
from exaone_ernie.hub_upload.quantize import quantize
from exaone_ernie.modeling.checkpoint import memory as placement
from exaone_ernie.modeling.moe.experts import ExpertList
from exaone_ernie.modeling.moe.placement import split_experts

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tokens(2, 20)


@pytest.fixture(scope="module")
def in_float32(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("float32")
    stock(checkpoint(MOE)).save_pretrained(folder / "saved", max_shard_size="1MB")
    return build(folder / "saved", folder / "repo")


def banks(model):
    return [module for module in model.modules() if isinstance(module, ExpertList)]


def on_demand(model):
    return [bank.on_demand for bank in banks(model)]


def mapped_files(tensors):
    """The files that the tensors' memory belongs to; "" for memory of the process's own."""
    regions = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [(range(*(int(end, 16) for end in region[0].split("-"))), "".join(region[5:])) for region in regions]
    return {next(file for span, file in spans if tensor.data_ptr() in span) for tensor in tensors}


@pytest.mark.parametrize("name", [MOE, BIG_MOE])
def test_logits_equal_the_in_memory_ones(checkpoint, name):
    folder = checkpoint(name, shard_bytes=1 << 19)
    lazy, whole = (ours(folder, "auto", experts_on_demand=choice) for choice in (True, False))
    assert all(on_demand(lazy)) and banks(lazy) and not banks(whole)
    assert torch.equal(lazy(IDS).logits, whole(IDS).logits)
    assert torch.equal(greedy(lazy, IDS, 8), greedy(whole, IDS, 8))
    assert lazy.last_backend.kernels == "numba"


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_float32_is_exact(in_float32, backend):
    model = ours(in_float32, experts_on_demand=True, backend=backend)
    assert_exact(model(IDS).logits, stock(in_float32)(IDS).logits)
    assert model.last_backend.kernels == backend


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("bits", [None, 4])
def test_experts_are_the_pages_of_the_checkpoint(checkpoint, tmp_path, bits):
    folder = checkpoint(MOE, shard_bytes=1 << 19)
    folder = quantize(folder, tmp_path / "packed", bits, fast=True) if bits else folder
    model = ours(folder, "auto", experts_on_demand=True)
    model(IDS)
    files = {str(file.resolve()) for file in folder.glob("*.safetensors")}
    assert set() < mapped_files(weight for bank in banks(model) for weight in bank.parameters()) <= files
    assert not mapped_files([model.model.layers[1].mlp.experts[0].gate_proj(torch.ones(128).bfloat16())]) & files


def test_it_is_automatic_only_when_memory_is_short(checkpoint, monkeypatch):
    folder = checkpoint(MOE)
    assert not banks(ours(folder, "auto"))
    monkeypatch.setattr(placement, "available_memory", lambda: (folder / "model.safetensors").stat().st_size)
    assert on_demand(ours(folder, "auto")) == on_demand(ours(folder, "auto", device_map="cpu")) == [True] * 3
    assert not banks(ours(folder, "auto", experts_on_demand=False))
    assert not banks(ours(folder, torch.float32))
    assert not banks(ours(checkpoint(ERNIE), "auto"))


def test_the_limit_of_a_container_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "CONTAINER_LIMIT", tmp_path / "memory.max")
    placement.CONTAINER_LIMIT.write_text("4096\n")
    (tmp_path / "memory.stat").write_text("anon 96\nfile 3000\n")
    assert placement.available_memory() == 4000
    placement.CONTAINER_LIMIT.write_text("max\n")
    assert 4096 < placement.available_memory() < float("inf")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        (ERNIE, {}, "experts_on_demand needs a mixture of experts"),
        (MOE, {"dtype": torch.float16}, "would read them all"),
        (MOE, {"disable_mmap": True}, "disable_mmap copies"),
        (MOE, {"device_map": {"": "disk"}}, "device_map must be"),
    ],
)
def test_what_would_copy_the_experts_is_refused(checkpoint, name, arguments, message):
    with pytest.raises(ValueError, match=message):
        ours(checkpoint(name), **{"dtype": "auto", "experts_on_demand": True} | arguments)


def test_a_config_that_names_another_dtype_is_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(MOE), tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text()) | {"dtype": "float32", "torch_dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="would read them all"):
        ours(folder, "auto", experts_on_demand=True)
    assert banks(ours(folder, "bfloat16", experts_on_demand=True))


@pytest.mark.parametrize("target", ["model", "elsewhere"])
def test_saving_loses_nothing(checkpoint, tmp_path, target):
    source = checkpoint(MOE, shard_bytes=1 << 19)
    model = ours(shutil.copytree(source, tmp_path / "model"), "auto", experts_on_demand=True)
    before = model(IDS).logits
    model.save_pretrained(tmp_path / target)
    assert_same_tensors(stored_tensors(tmp_path / target), stored_tensors(source))
    assert torch.equal(model(IDS).logits, before)
    assert torch.equal(ours(tmp_path / target, "auto", experts_on_demand=True)(IDS).logits, before)


@pytest.mark.parametrize("auto_class", [AutoModelForCausalLM, AutoModel, AutoModelForSequenceClassification])
def test_as_remote_code(in_float32, auto_class):
    model = auto_class.from_pretrained(in_float32, trust_remote_code=True, experts_on_demand=True, backend="torch")
    assert type(model).__module__.startswith("transformers_modules.")
    assert model.base_model.layers[1].mlp.experts.on_demand
    assert_exact(model.base_model(IDS).last_hidden_state, stock(in_float32).model(IDS).last_hidden_state)


def test_gradients_reach_the_experts(in_float32):
    models = [ours(in_float32, experts_on_demand=choice) for choice in (True, False)]
    with torch.enable_grad():
        for model in models:
            model(IDS, labels=IDS).loss.backward()
    listed, stacked = (model.model.layers[1].mlp.experts for model in models)
    assert stacked.down_proj.grad[0].any()
    torch.testing.assert_close(listed[0].down_proj.weight.grad, stacked.down_proj.grad[0])


# A small GPU


def bytes_for(model, layers):
    """Everything but the routed experts, and those of `layers` layers."""
    bank = sum(weight.nbytes for weight in banks(model)[0].parameters())
    return sum(weight.nbytes for weight in model.parameters()) - (len(banks(model)) - layers) * bank


@pytest.mark.parametrize("layers", [0, 2, 3])
def test_the_experts_that_do_not_fit_stay_behind(in_float32, layers):
    model = ours(in_float32, experts_on_demand=True)
    split_experts(model, torch.device("meta"), bytes_for(model, layers))
    staying = tuple(f"model.layers.{i}.mlp.experts." for i in range(1 + layers, 4))
    assert on_demand(model) == [False] * layers + [True] * (3 - layers)
    for name, weight in model.named_parameters():
        assert weight.device.type == ("cpu" if name.startswith(staying) else "meta"), name


def test_a_device_too_small_for_the_rest_is_refused(in_float32):
    model = ours(in_float32, experts_on_demand=True)
    with pytest.raises(ValueError, match="even without its routed experts"):
        split_experts(model, torch.device("meta"), bytes_for(model, 0) - 1)


def test_experts_on_cpu_needs_a_gpu(in_float32, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="needs a CUDA GPU"):
        ours(in_float32, device_map="experts_on_cpu")


@pytest.mark.gpu
def test_experts_on_cpu(in_float32):
    whole = ours(in_float32, experts_on_demand=True)
    model = ours(in_float32, device_map="experts_on_cpu", max_memory={0: bytes_for(whole, 1)})
    assert [next(bank.parameters()).device.type for bank in banks(model)] == ["cuda", "cpu", "cpu"]
    assert_exact(model(IDS.cuda()).logits.cpu(), whole(IDS).logits)
    assert torch.equal(greedy(model, IDS.cuda(), 8).cpu(), greedy(whole, IDS, 8))
