"""State dicts, the arguments of `from_pretrained`, and a Hub whose branch moves."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from mock_hub import contents, edit_json, hub_fixture  # noqa: F401
from tiny import ERNIE, MOE, assert_exact, assert_same_tensors, ours, stock, stored_tensors, tokens
from transformers import AutoModelForCausalLM

from exaone_ernie.hub_upload.build import build

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tokens(2, 12)
EXPERT = "model.layers.2.mlp.experts.5.up_proj.weight"
FORMS = pytest.mark.parametrize("listed", [False, True], ids=["stacked", "on demand"])
ASSIGN = pytest.mark.parametrize("assign", [False, True])


def load(folder, listed=False, **arguments):
    return ours(folder, "auto", backend="torch", experts_on_demand=listed, **arguments)


def published(folder):
    tensors = stored_tensors(folder)
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}


def assert_same_logits(model, folder):
    assert_exact(model.float()(IDS).logits, stock(folder)(IDS).logits)


# State dicts


@FORMS
@ASSIGN
@pytest.mark.parametrize("naming", ["published", "stock"])
def test_a_complete_state_dict_loads(checkpoint, listed, assign, naming):
    model, other = load(checkpoint(MOE), listed), checkpoint(MOE, seed=1)
    state = published(other) if naming == "published" else stock(other, "auto").state_dict()
    model.load_state_dict(state, assign=assign)
    assert model.model.mtp is not None
    assert_same_logits(model, other)


@pytest.mark.parametrize("naming", ["published", "stock"])
def test_assigning_fills_a_model_without_weights(checkpoint, naming):
    source = checkpoint(MOE)
    model = load(source).to("meta")
    state = published(source) if naming == "published" else stock(source, "auto").state_dict()
    model.load_state_dict(state, assign=True)
    assert not any(weight.is_meta for weight in model.parameters())
    assert_same_tensors(dict(model.model.layers.state_dict()), stock(source, "auto").model.layers.state_dict())


@FORMS
@pytest.mark.parametrize("name", [EXPERT, "model.mtp_hidden_norm.0.weight"])
def test_a_missing_tensor_is_named(checkpoint, listed, name):
    model, state = load(checkpoint(MOE), listed), published(checkpoint(MOE))
    del state[name]
    with pytest.raises(RuntimeError, match=f"Missing key.*({EXPERT}|hidden_norm)"):
        model.load_state_dict(state)
    assert len(model.load_state_dict(state, strict=False).missing_keys) == 1


@FORMS
@ASSIGN
@pytest.mark.parametrize("shape", [(1, 128), (128, 64)])
def test_an_expert_of_the_wrong_shape_is_named(checkpoint, listed, assign, shape):
    state = published(checkpoint(MOE)) | {EXPERT: torch.ones(shape).bfloat16()}
    with pytest.raises(RuntimeError, match=f"size mismatch for {EXPERT}"):
        load(checkpoint(MOE), listed).load_state_dict(state, assign=assign)


@ASSIGN
def test_a_state_dict_may_come_in_pieces(checkpoint, assign):
    model, other = load(checkpoint(MOE)), checkpoint(MOE, seed=1)
    tensors = list(published(other).items())
    for piece in (tensors[::2], tensors[1::2]):
        assert not model.load_state_dict(dict(piece), strict=False, assign=assign).unexpected_keys
    assert_same_logits(model, other)


# Other places and names for the weights


def test_the_names_in_memory_lead_back_to_the_published_ones(checkpoint, tmp_path):
    load(checkpoint(MOE)).save_pretrained(tmp_path / "held", save_original_format=False)
    load(tmp_path / "held").save_pretrained(tmp_path / "published")
    assert_same_tensors(stored_tensors(tmp_path / "published"), stored_tensors(checkpoint(MOE)))


@pytest.mark.parametrize("size", ["600KB", "1GB"])
def test_a_variant_is_a_checkpoint_like_any_other(checkpoint, tmp_path, size):
    load(checkpoint(MOE)).save_pretrained(tmp_path / "a", variant="v", max_shard_size=size)
    load(tmp_path / "a", listed=True, variant="v").save_pretrained(tmp_path / "b")
    assert_same_tensors(stored_tensors(tmp_path / "b"), stored_tensors(checkpoint(MOE)))
    with pytest.raises(ValueError, match="has shape"):
        load(tmp_path / "a", variant="v", intermediate_size=64)


@pytest.mark.parametrize("way", ["state_dict", "key_mapping", "pickle", "transformers_weights"])
def test_the_multi_token_head_comes_along(checkpoint, tmp_path, way):
    folder, tensors = shutil.copytree(checkpoint(MOE), tmp_path / "m"), stored_tensors(checkpoint(MOE))
    if way == "state_dict":
        template = load(folder)
        model = type(template).from_pretrained(None, config=template.config, state_dict=tensors)
    elif way == "key_mapping":
        model = load(folder, key_mapping={"^backbone": "model"})
    elif way == "pickle":
        (folder / "model.safetensors").unlink()
        torch.save(tensors, folder / "pytorch_model.bin")
        model = load(folder)
    else:
        (folder / "model.safetensors").rename(folder / "mine.safetensors")
        edit_json(folder / "config.json", transformers_weights="mine.safetensors")
        model = load(folder)
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(stored_tensors(tmp_path / "saved"), stored_tensors(checkpoint(MOE)))
    assert_same_logits(load(tmp_path / "saved"), checkpoint(MOE))


# Settings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_settings_are_read_in_any_encoding(checkpoint, tmp_path, encoding, file):
    folder = shutil.copytree(checkpoint(ERNIE), tmp_path / "model")
    settings = json.loads((folder / file).read_text()) if file == "config.json" else {}
    (folder / file).write_text(json.dumps(settings | {"eos_token_id": [7, 9]}), encoding=encoding)
    assert load(folder).generation_config.eos_token_id == [7, 9]


def test_a_broken_generation_config_is_named(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(ERNIE), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": 7,}')
    with pytest.raises(ValueError, match=r"generation_config\.json is not valid JSON"):
        load(folder)


def test_a_token_id_given_at_load_reaches_generation(checkpoint):
    assert load(checkpoint(ERNIE), eos_token_id=9).generation_config.eos_token_id == 9


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        (ERNIE, {"experts_on_demand": True}),
        (ERNIE, {"device_map": "experts_on_cpu"}),
        (MOE, {"max_memory": {"cpu": "1MB"}, "experts_on_demand": True}),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_named(checkpoint, name, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        ours(checkpoint(name), "auto", **arguments)


# The Hub


@pytest.fixture(scope="module")
def two_commits(checkpoint, tmp_path_factory):
    """Repos that differ in config, weights and generation config, and the model that each holds."""
    repos = []
    for seed in (0, 1):
        source = checkpoint(ERNIE, seed=seed, shard_bytes=600_000, rope_theta=10.0 ** (seed + 1))
        folder = build(source, tmp_path_factory.mktemp("commit") / "repo")
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 7 + seed}))
        repos.append((folder, stock(folder)))
    return repos


@pytest.mark.parametrize("moves_after", [r"config\.json", r"index\.json", r"00001-of"])
@pytest.mark.parametrize("route", ["auto", "class"])
def test_a_branch_that_moves_gives_one_commit(hub, two_commits, route, moves_after):
    (first, _), (second, _) = two_commits
    repo = hub.add("bob/model", first)
    hub.fail(f"GET /bob/model/resolve/.*{moves_after}", lambda: repo.commit(contents(second)), after=True)
    cls = AutoModelForCausalLM if route == "auto" else type(load(first))
    model = cls.from_pretrained("bob/model", trust_remote_code=True, dtype=torch.float32, backend="torch")
    assert len(repo.commits) == 2
    wanted = two_commits[model.generation_config.eos_token_id - 7][1]
    assert model.generation_config.to_diff_dict() == wanted.generation_config.to_diff_dict()
    assert_exact(model(IDS).logits, wanted(IDS).logits)


def test_a_revision_is_honoured_and_then_cached(hub, two_commits):
    (first, _), (second, wanted) = two_commits
    hub.add("bob/model", first).commit(contents(second), "next")
    for offline in (False, True):
        hub.log.clear()
        model = ours("bob/model", revision="next", local_files_only=offline, backend="torch")
        assert_exact(model(IDS).logits, wanted(IDS).logits)
    assert not [line for line in hub.log if re.search("bob/model", line)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_stacking_the_experts_leaves_their_files_out_of_memory(checkpoint):
    folder = checkpoint(MOE, moe_intermediate_size=2048)
    model = ours(folder, torch.bfloat16)
    mappings = re.findall(rf"{re.escape(str(folder))}.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S)
    assert mappings and sum(map(int, mappings)) << 10 < 0.5 * model.get_memory_footprint()
