"""Saving loses nothing, and every Auto class works on what is saved."""

import json
import os

import pytest
import torch
import transformers
from mock_hub import contents, hub_fixture  # noqa: F401
from tiny import (
    ALL_SIX,
    ERNIE,
    FAMILIES,
    HYBRID,
    MOE,
    assert_exact,
    assert_same_tensors,
    left_padded,
    ours,
    stock,
    stored_tensors,
    tokens,
)

from exaone_ernie.hub_upload.build import build

pytestmark = pytest.mark.usefixtures("no_grad")
HEADS = ["", "ForSequenceClassification", "ForTokenClassification"]


def remote(folder, auto="ForCausalLM", **kwargs):
    model = getattr(transformers, f"AutoModel{auto}").from_pretrained(
        folder, trust_remote_code=True, backend="torch", **kwargs
    )
    assert type(model).__module__.startswith("transformers_modules.")
    return model


@pytest.mark.parametrize("route", ["package", "remote code"])
@pytest.mark.parametrize("name", ALL_SIX)
def test_every_tensor_comes_back_bit_for_bit(checkpoint, tmp_path, name, route):
    source, saved, ids = checkpoint(name), tmp_path / "saved", tokens(1, 20)
    model = ours(source, "auto") if route == "package" else remote(build(source, tmp_path / "built"))
    model.save_pretrained(saved, max_shard_size="600KB")
    assert_same_tensors(stored_tensors(saved), stored_tensors(source))
    configs = [json.loads((folder / "config.json").read_text()) for folder in (source, saved)]
    assert all(configs[0][key] == configs[1][key] for key in ("architectures", "model_type"))
    wanted = stock(source, attn_implementation="eager")(ids).logits
    assert torch.equal(stock(saved, attn_implementation="eager")(ids).logits, wanted)
    assert_exact(remote(saved, dtype=torch.float32)(ids).logits, wanted)


def test_saving_over_the_source_replaces_its_shards(checkpoint, tmp_path):
    ours(checkpoint(MOE), "auto").save_pretrained(tmp_path)
    for size in ("300KB", "600KB", "1GB"):
        ours(tmp_path, "auto").save_pretrained(tmp_path, max_shard_size=size)
        assert_same_tensors(stored_tensors(tmp_path), stored_tensors(checkpoint(MOE)))
    assert [path.name for path in tmp_path.glob("model*.safetensors*")] == ["model.safetensors"]
    assert not list(tmp_path.glob(".*"))


def test_a_failed_save_leaves_the_folder_as_it_was(checkpoint, tmp_path, monkeypatch):
    def full_disk(tensors, path, **_):
        open(path, "wb").close()
        raise OSError("No space left on device")

    model = ours(checkpoint(MOE), "auto")
    model.save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.float().save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_offloaded_model_saves_whole(checkpoint, tmp_path):
    model = ours(checkpoint(MOE), "auto", device_map="auto", max_memory={"cpu": "1MB"}, offload_folder=tmp_path / "off")
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(stored_tensors(tmp_path / "saved"), stored_tensors(checkpoint(MOE)))


def test_what_stock_saved_loads_though_it_dropped_the_multi_token_head(checkpoint, tmp_path):
    peer, ids = stock(checkpoint(MOE)), tokens(1, 9)
    for folder, original in ((tmp_path / "published", True), (tmp_path / "stacked", False)):
        peer.save_pretrained(folder, save_original_format=original)
        model = ours(folder)
        assert model.model.mtp is None
        assert_exact(model(ids).logits, peer(ids).logits)


@pytest.mark.parametrize(
    ("name", "auto"), [*((n, h) for n in FAMILIES for h in HEADS), (HYBRID, "ForQuestionAnswering")]
)
def test_task_heads_keep_the_backbone_and_round_trip(checkpoint, tmp_path, name, auto):
    batch, source = left_padded([tokens(20), tokens(6, seed=1)]), checkpoint(name)
    model = remote(build(source, tmp_path / "built"), auto, dtype=torch.float32)
    assert_exact(model.base_model(**batch)[0][0], stock(source).model(**batch)[0][0])
    model.save_pretrained(tmp_path / "saved")
    output = model(**batch)[0]
    assert torch.equal(remote(tmp_path / "saved", auto)(**batch)[0], output)
    if name == HYBRID or not auto:  # stock has no other heads for ERNIE
        peer = getattr(transformers, f"AutoModel{auto}").from_pretrained(tmp_path / "saved", trust_remote_code=False)
        torch.testing.assert_close(output[0], peer(**batch)[0][0], atol=2e-4, rtol=0)
    if auto == "ForSequenceClassification":
        torch.testing.assert_close(output[1], model(batch["input_ids"][1:, -6:]).logits[0])
        with torch.enable_grad():
            model(**batch, labels=torch.tensor([0, 1])).loss.backward()
        assert model.score.weight.grad.any() and model.model.layers[0].self_attn.q_proj.weight.grad.any()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_made_from_a_config_saves_and_reloads(checkpoint, tmp_path, name):
    template = ours(checkpoint(name))
    model, ids = type(template)(stock(checkpoint(name)).config).eval(), tokens(1, 20)
    model.resize_token_embeddings(520, mean_resizing=False)
    model.save_pretrained(tmp_path)
    logits = model(ids).logits
    assert logits.shape[-1] == 520
    assert_exact(logits, stock(tmp_path)(ids).logits)


def test_the_users_own_files_are_never_replaced(checkpoint, tmp_path):
    mine = dict.fromkeys(("loss.py", "cache.py", "modeling_ernie4_5_moe.py", "model.old.safetensors"), b"mine")
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    model = ours(checkpoint(MOE), "auto")
    model.save_pretrained(tmp_path)
    assert mine.items() <= contents(tmp_path).items()

    edited = tmp_path / "exaone_ernie_moe.py"
    edited.write_text(edited.read_text() + "# my change\n")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"exaone_ernie_moe\.py was edited"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("ending", ["Ctrl-C", "killed"])
@pytest.mark.parametrize("sizes", [("600KB", "600KB"), ("1GB", "600KB"), ("600KB", "1GB")], ids=str)
def test_an_interrupted_save_is_the_old_model_or_the_new_or_refused(checkpoint, tmp_path, monkeypatch, sizes, ending):
    """At every moment between two files. A killed process leaves the folder as it is at that moment."""
    sources = [checkpoint(ERNIE, seed=seed) for seed in (0, 1)]
    old, new = (ours(source, "auto") for source in sources)
    folder, real_replace, outcomes = tmp_path / "model", os.replace, []
    old.save_pretrained(folder, max_shard_size=sizes[0])
    before = contents(folder)

    def outcome():
        try:
            state = stock(folder, "auto").state_dict()
        except (OSError, ValueError):
            return "refused"
        whole = [all(map(torch.equal, state.values(), map(m.state_dict().get, state))) for m in (old, new)]
        return ("old", "new")[whole.index(True)]

    def replace(source, target):
        real_replace(source, target)
        moves.append(target)
        if ending == "killed" and "safetensors" in str(target):
            outcomes.append(outcome())
        elif ending == "Ctrl-C" and len(moves) == moment:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", replace)
    for moment in range(1, 99, 3):  # noqa: B007
        moves = []
        try:
            new.save_pretrained(folder, max_shard_size=sizes[1])
            break
        except KeyboardInterrupt:
            assert contents(folder) == before
    assert outcome() == "new" and (moment > 20 or set(outcomes) == {"refused", "new"})


def test_push_to_hub_carries_the_code_and_leaves_the_local_card(hub, checkpoint, tmp_path):
    model, folder = ours(checkpoint(ERNIE), "auto"), tmp_path / "saved"
    folder.mkdir()
    (folder / "README.md").write_text("mine")
    model.save_pretrained(folder, push_to_hub=True, repo_id="alice/saved")
    model.push_to_hub("alice/pushed")
    assert (folder / "README.md").read_text() == "mine"
    for repo in ("alice/saved", "alice/pushed"):
        assert contents(folder).keys() <= hub.repos[repo].files.keys()
        assert torch.equal(remote(repo).lm_head.weight, model.lm_head.weight)
