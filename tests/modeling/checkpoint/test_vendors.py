"""AWQ and GPTQ checkpoints stay packed on our kernels, with no other package."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from mock_hub import edit_json
from safetensors.torch import load_file, save_file
from stepping import stepwise_logits
from tiny import assert_exact, assert_recorded, assert_same_tensors, ours, stock, stored_tensors, tokens

from exaone_ernie.hub_upload.build import build

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tokens(2, 14) % 64
KINDS = ["awq", "gptq", "gptq-reordered", "gptq-8-bit"]


@pytest.fixture(scope="module")
def vendors(tmp_path_factory):
    """A tiny random EXAONE, packed by the layers of AutoAWQ 0.2.6 and AutoGPTQ 0.7.1, and as they unpack it."""
    folder = tmp_path_factory.mktemp("vendors")
    with tarfile.open(Path(__file__).parents[2] / "data" / "vendors.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_the_logits_of_the_weights_that_its_library_unpacks(vendors, kind, backend):
    model = ours(vendors / kind, backend=backend)
    assert_exact(stepwise_logits(model, IDS), stock(vendors / f"{kind}-unpacked")(IDS).logits)
    linear = model.model.layers[0].mlp.down_proj
    assert linear.weight_packed.nbytes * 8 == linear.in_features * linear.out_features * linear.bits
    assert (linear.order is not None) == (kind == "gptq-reordered")
    if backend == "numba":
        assert_recorded(model)


@pytest.mark.parametrize("kind", KINDS)
def test_saving_building_and_reloading_its_state_lose_nothing(vendors, tmp_path, kind):
    model = ours(build(vendors / kind, tmp_path / "built"), "auto")
    wanted = model(IDS).logits
    model.load_state_dict(
        {name: torch.zeros_like(t) if "qweight" in name else t for name, t in model.state_dict().items()}
    )
    assert not torch.equal(model(IDS).logits, wanted)
    model.load_state_dict(stored_tensors(vendors / kind), strict=False)  # without the tied head
    assert torch.equal(model(IDS).logits, wanted)
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(stored_tensors(tmp_path / "saved"), stored_tensors(vendors / kind))
    schemes = (
        json.loads((f / "config.json").read_bytes())["quantization_config"]
        for f in (tmp_path / "saved", vendors / kind)
    )
    assert next(schemes) == next(schemes)


def test_an_offloaded_layer_and_gradients(vendors, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "lm_head", "model.norm", "model.rotary_emb"], "cpu")
    folder, peer = vendors / "gptq-reordered", stock(vendors / "gptq-reordered-unpacked")
    offloaded = ours(folder, device_map=places | {"model.layers.0": "disk"}, offload_folder=tmp_path)
    assert_exact(offloaded(IDS).logits, peer(IDS).logits)
    models = ours(folder), peer
    with torch.enable_grad():
        for model in models:
            model(IDS, labels=IDS).loss.backward()
    torch.testing.assert_close(*(model.model.embed_tokens.weight.grad for model in models), atol=1e-5, rtol=1e-3)


def test_uneven_groups_and_a_wrong_group_size_are_named(vendors, tmp_path):
    folder = shutil.copytree(vendors / "gptq", tmp_path / "edited")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.0.mlp.down_proj.g_idx"][0] = 1
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.down_proj\.g_idx does not divide"):
        ours(folder)
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 16})
    with pytest.raises(ValueError, match="group_size=32"):
        ours(folder)
