import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from mock_hub import (
    ROUND_TRIP,
    assert_round_trips,
    contents,
    edit_json,
    hub_fixture,  # noqa: F401
    make_source,
    make_tokenizer,
    refusal,
    run_bare,
    source_fixture,  # noqa: F401
)
from tiny import ERNIE, FAMILIES, HYBRID, assert_same_tensors, ours, stock, stored_tensors
from transformers import AutoModelForCausalLM, AutoTokenizer

from exaone_ernie.hub_upload.build import build

CHECK_IMPORTS = """
from pathlib import Path
from transformers.dynamic_module_utils import check_imports

for folder in sys.argv[1:]:
    assert len([check_imports(file) for file in Path(folder).glob("*.py")]) > 10
"""
TOKENIZER_CODE = """
from transformers import PreTrainedTokenizerFast

from .casing import recase


class Shouting(PreTrainedTokenizerFast):
    def encode(self, text, **kwargs):
        return super().encode(recase(text), **kwargs)
"""


def test_a_built_repo_works_without_the_package_or_any_optional_one(checkpoint, tmp_path):
    sources = [checkpoint(name) for name in FAMILIES]
    repos = [build(source, tmp_path / f"repo{i}") for i, source in enumerate(sources)]
    done = run_bare(CHECK_IMPORTS + ROUND_TRIP, *repos, cwd=tmp_path)
    assert_round_trips(done.stdout, sources)
    hints = [line for line in done.stderr.splitlines() if "pip install" in line and "numba" in line]
    assert len(hints) == 2 * len(repos)  # once for each model, in eight passes


def test_a_later_save_into_the_new_folder_does_not_reach_the_source(source, tmp_path, capsys):
    before, tensors = contents(source), stored_tensors(source)
    out = build(source, tmp_path / "out")
    assert "100%" in capsys.readouterr().err
    assert_same_tensors(stored_tensors(out), tensors)
    for path in out.iterdir():
        path.write_bytes(b"saved over")  # in place, which is what would pass through a link
    assert contents(source) == before


def test_an_interrupted_build_leaves_nothing(source, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "copyfileobj", interrupt)
    with pytest.raises(KeyboardInterrupt):
        build(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_a_folder_in_use_is_not_written_to(source, capsys):
    before = contents(source)
    assert "already exists" in refusal(capsys, "build", source, source)
    assert contents(source) == before


def test_building_a_built_repo_changes_nothing(source, tmp_path):
    once = build(source, tmp_path / "once", base_model="someone/base")
    assert contents(build(once, tmp_path / "twice")) == contents(once)


def test_only_the_models_own_files_come_along(source, tmp_path):
    clean = contents(build(source, tmp_path / "clean"))
    for name in ("optimizer.pt", "training_args.bin", "trainer_state.json", ".env", "token", "train.py", "ops.py"):
        (source / name).write_text("private")
    for name in ("checkpoint-5/tokenizer.json", "additional_chat_templates/.notes.jinja"):
        (source / name).parent.mkdir()
        (source / name).write_text("private")
    shutil.copyfile(next(source.glob("*.safetensors")), source / "optimizer.safetensors")
    edit_json(source / "config.json", _name_or_path="/home/someone/run")
    assert contents(build(source, tmp_path / "out")) == clean


@pytest.mark.parametrize("name", ["LICENSE", "README.md", "chat_template.jinja", "verification.json"])
def test_a_link_cannot_bring_another_file_along(source, tmp_path, capsys, name):
    (tmp_path / "token").write_text("hf_private")
    (source / name).unlink(missing_ok=True)
    (source / name).symlink_to(tmp_path / "token")
    assert f"{name} is a link" in refusal(capsys, "build", source, tmp_path / "out")


def test_the_links_of_a_hub_cache_are_followed(hub, source, tmp_path):
    hub.add("bob/base", source)
    out = build(snapshot_download("bob/base"), tmp_path / "out")
    assert (out / "LICENSE").read_text() == "The terms.\n" and not any(path.is_symlink() for path in out.iterdir())


def test_every_chat_template_comes_along(hub, checkpoint, tmp_path):
    templates = {"default": "plain", "tool_use": "with tools"}
    source = make_source(checkpoint(ERNIE), tmp_path / "source", templates)
    hub.add("bob/base", source)
    for i, origin in enumerate((source, "bob/base")):
        assert AutoTokenizer.from_pretrained(build(origin, tmp_path / f"out{i}")).chat_template == templates


def test_a_tokenizer_keeps_its_own_code(source, tmp_path, capsys):
    (source / "tokenization_shouting.py").write_text(TOKENIZER_CODE)
    (source / "casing.py").write_text("recase = str.upper\n")
    classes = [None, "tokenization_shouting.Shouting"]
    edit_json(source / "tokenizer_config.json", tokenizer_class="Shouting", auto_map={"AutoTokenizer": classes})
    out = build(source, tmp_path / "out")
    assert AutoTokenizer.from_pretrained(out, trust_remote_code=True).encode("hi") == make_tokenizer().encode("HI")
    assert contents(build(out, tmp_path / "again")) == contents(out)

    (source / "casing.py").write_text("from .exaone_ernie_ops import recase\n")
    (source / "exaone_ernie_ops.py").write_text("recase = str.upper\n")
    assert "needs exaone_ernie_ops.py" in refusal(capsys, "build", source, tmp_path / "clash")


def test_a_tokenizer_whose_code_was_not_saved_still_loads(source, tmp_path):
    classes = ["tokenization_ernie4_5.Ernie4_5_Tokenizer", None]
    edit_json(
        source / "tokenizer_config.json", tokenizer_class="Ernie4_5_Tokenizer", auto_map={"AutoTokenizer": classes}
    )
    wanted = AutoTokenizer.from_pretrained(source, trust_remote_code=False).encode("안녕 你好")
    out = build(source, tmp_path / "out")
    assert AutoTokenizer.from_pretrained(out, trust_remote_code=True).encode("안녕 你好") == wanted
    assert contents(build(out, tmp_path / "again")) == contents(out)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_a_windows_editor_becomes_one_that_stock_reads(checkpoint, tmp_path, encoding):
    source = shutil.copytree(checkpoint(HYBRID), tmp_path / "source")
    config = json.loads((source / "config.json").read_bytes())
    kinds = config.pop("layer_types")
    (source / "config.json").write_text(json.dumps(config, indent=2), encoding=encoding, newline="\r\n")
    assert stock(build(source, tmp_path / "out")).config.layer_types == kinds


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_file_from_a_windows_editor_becomes_one_that_stock_reads(source, tmp_path, encoding):
    wanted = contents(build(source, tmp_path / "clean"))
    for path in [*source.glob("*.json"), *source.glob("*.jinja"), source / "README.md"]:
        path.write_text(path.read_text("utf-8"), encoding)
    out = build(source, tmp_path / "out")
    assert contents(out) == wanted and stock(out).generation_config.eos_token_id == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("generation_config.json", '{"eos_token_id": 2,}'),
        ("generation_config.json", '{"max_new_tokens": -1}'),
        ("special_tokens_map.json", '{"eos_token": "</s>",}'),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1"),
        ("README.md", "우리 모델"),
    ],
)
def test_a_companion_that_stock_cannot_read_is_named(source, tmp_path, capsys, name, text):
    (source / name).write_text(text, "cp949")
    assert name in refusal(capsys, "build", source, tmp_path / "out")


def test_gaps_that_only_stock_would_fall_into_are_closed(source, tmp_path):
    wanted = stock(source).lm_head.weight
    edit_json(source / "model.safetensors.index.json", metadata=None)
    edit_json(source / "config.json", quantization_config={})
    assert torch.equal(stock(build(source, tmp_path / "out")).lm_head.weight, wanted)


@pytest.mark.parametrize("shard_bytes", [600_000, 1 << 30])
def test_a_first_load_needs_no_listing(hub, checkpoint, shard_bytes):
    source = checkpoint(ERNIE, shard_bytes=shard_bytes)
    hub.add("bob/base", source)
    hub.fail("/tree/", 429, times=1000)
    assert torch.equal(ours("bob/base").lm_head.weight, ours(source).lm_head.weight)


def test_published_code_checks_the_files_that_transformers_downloads(hub, source, tmp_path):
    repo = hub.add("bob/built", build(source, tmp_path / "built"))
    with pytest.raises(ValueError, match="has shape"):
        AutoModelForCausalLM.from_pretrained("bob/built", trust_remote_code=True, intermediate_size=64)
    shards = sorted(name for name in repo.files if name.endswith(".safetensors"))
    asked = sorted(line.rpartition("/")[2] for line in hub.log if line.startswith("GET") and line.endswith("tensors"))
    assert asked == shards == sorted(set(hub.downloaded) & set(shards))
    assert not any(line.endswith(f"/tree/{repo.refs['main']}") for line in hub.log)


def test_force_download_repairs_the_cache_and_fetches_a_sound_file_once(hub, source):
    hub.add("bob/base", source)
    broken, sound, *_ = sorted(Path(snapshot_download("bob/base")).glob("*.safetensors"))
    broken.write_bytes(b"")
    hub.downloaded.clear()
    assert torch.equal(ours("bob/base", force_download=True).lm_head.weight, ours(source).lm_head.weight)
    assert hub.downloaded.count(sound.name) == 1


def test_a_load_stays_at_one_commit(hub, source, checkpoint):
    base = hub.add("bob/base", source)
    later = base.files | contents(checkpoint(ERNIE, seed=1, shard_bytes=600_000))
    hub.fail("GET .*/config.json", lambda: base.commit(later), after=True)
    assert torch.equal(ours("bob/base").lm_head.weight, ours(source).lm_head.weight)
    assert base.files == later


def test_a_hub_source_stays_at_one_commit(hub, source, tmp_path):
    base = hub.add("bob/base", source)
    hub.fail("/tree/", lambda: base.commit(base.files | {"LICENSE": b"Other terms."}))
    assert (build("bob/base", tmp_path / "out") / "LICENSE").read_text() == "The terms.\n"


@pytest.mark.parametrize("revision", ["v1", "refs/pr/3", "commit"])
def test_a_revision_is_checked_and_loaded_and_not_main(hub, source, tmp_path, revision):
    base = hub.add("bob/base", source)
    commit = base.commit(base.files, revision)
    base.commit({name: b"version 1" if name.endswith("safetensors") else data for name, data in base.files.items()})
    revision = commit if revision == "commit" else revision
    out = build("bob/base", tmp_path / "out", revision=revision)
    assert_same_tensors(stored_tensors(out), stored_tensors(source))
    with pytest.raises(ValueError, match="LFS pointer"):
        ours("bob/base")
    assert torch.equal(ours("bob/base", revision=revision).lm_head.weight, ours(source).lm_head.weight)


def test_a_revision_that_transformers_has_resolved_keeps_its_commit(hub, source):
    client = pytest.importorskip("huggingface_hub", minversion="2.8").HfApi()
    base = hub.add("bob/base", source)
    revision = client.resolve_revision("bob/base")  # as a string it is "main"
    base.commit({name: b"version 1" if name.endswith("safetensors") else data for name, data in base.files.items()})
    assert torch.equal(ours("bob/base", revision=revision).lm_head.weight, ours(source).lm_head.weight)


def test_a_subfolder_of_a_hub_repo_loads(hub, source, tmp_path):
    hub.add("bob/base", shutil.copytree(source, tmp_path / "repo/runs/best").parents[1])
    assert torch.equal(ours("bob/base", subfolder="runs/best").lm_head.weight, ours(source).lm_head.weight)


@pytest.mark.parametrize("shard_bytes", [600_000, 1 << 30])
@pytest.mark.parametrize("trouble", ["HF_HUB_OFFLINE", "local_files_only", "unreachable", 503])
def test_a_cached_model_is_checked_and_loaded_without_the_hub(hub, checkpoint, monkeypatch, shard_bytes, trouble):
    hub.add("bob/base", checkpoint(ERNIE, shard_bytes=shard_bytes))
    wanted = stock("bob/base").lm_head.weight  # stock fills the cache, with none of our look-ups
    if trouble == "unreachable":
        hub.stop()
    elif trouble == 503:
        hub.fail("", 503, times=1000)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "HF_HUB_OFFLINE")
    options = {"local_files_only": trouble == "local_files_only"}
    assert torch.equal(ours("bob/base", **options).lm_head.weight, wanted)
    with pytest.raises(ValueError, match="has shape"):
        ours("bob/base", intermediate_size=64, **options)
