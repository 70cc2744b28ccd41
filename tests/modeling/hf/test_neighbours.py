"""Other libraries, and other classes of transformers, take our models and configs."""

import pytest
import torch
from mock_hub import make_source
from tiny import ERNIE, FAMILIES, HYBRID, assert_exact, left_padded, ours, stock, tokens
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

from exaone_ernie.hub_upload.build import build

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("name", FAMILIES)
def test_our_config_builds_stocks_class_and_through_auto_our_own(checkpoint, name):
    model, peer, ids = ours(checkpoint(name)), stock(checkpoint(name)), tokens(1, 20)
    twins = type(peer)(model.config), AutoModelForCausalLM.from_config(model.config)
    for twin in twins:
        twin.load_state_dict(peer.state_dict())
        assert_exact(twin.eval()(ids).logits, peer(ids).logits)
    assert type(twins[1]) is type(model) and type(AutoModel.from_config(model.config)) is type(model.model)
    assert type(AutoModelForCausalLM.from_config(peer.config)) is type(peer)


def test_sentence_transformers(checkpoint, tmp_path, without_numba):
    from sentence_transformers import SentenceTransformer

    repo = str(build(make_source(checkpoint(HYBRID), tmp_path / "source"), tmp_path / "repo"))
    options = {"dtype": torch.float32}
    model = SentenceTransformer(repo, trust_remote_code=True, model_kwargs=options)
    assert type(model.transformers_model).__name__ == "FlashExaone4Model"
    texts = ["A longer sentence than the window.", "Short."]
    assert_exact(
        *(m.encode(texts, convert_to_tensor=True) for m in (model, SentenceTransformer(repo, model_kwargs=options)))
    )


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask, use_cache=False).logits


EXAMPLE = left_padded([tokens(9), tokens(4, seed=1)])
OTHER = left_padded([tokens(31, seed=2), tokens(20, seed=3), tokens(2, seed=4)])
FREE = {name: {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC} for name in EXAMPLE}


def assert_stocks_on_other_shapes(logits, folder):
    is_real = OTHER["attention_mask"].bool()
    positions = (OTHER["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_exact(logits[is_real], stock(folder)(**OTHER, position_ids=positions).logits[is_real])


@pytest.mark.parametrize("name", FAMILIES)
def test_torch_export_with_dynamic_shapes(checkpoint, name):
    folder = (
        checkpoint(name, num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
        if name == HYBRID
        else checkpoint(name)
    )
    program = torch.export.export(Logits(ours(folder)), (), EXAMPLE, dynamic_shapes=FREE)
    assert_stocks_on_other_shapes(program.module()(**OTHER), folder)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export(checkpoint, tmp_path, dynamo):
    from onnxruntime import InferenceSession

    folder = checkpoint(ERNIE, num_hidden_layers=1)
    axes = {name: {0: "rows", 1: "tokens"} for name in EXAMPLE}
    shapes = {"dynamic_shapes": FREE} if dynamo else {"dynamic_axes": axes}
    model = Logits(ours(folder)).eval()
    torch.onnx.export(
        model, tuple(EXAMPLE.values()), tmp_path / "model.onnx", input_names=list(EXAMPLE), dynamo=dynamo, **shapes
    )
    (logits,) = InferenceSession(tmp_path / "model.onnx").run(None, {name: x.numpy() for name, x in OTHER.items()})
    assert_stocks_on_other_shapes(torch.from_numpy(logits), folder)
