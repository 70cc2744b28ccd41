"""Versions, and repos that an earlier release wrote."""

import json
import tarfile
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from mock_hub import contents, edit_json, hub_fixture, refusal, source_fixture  # noqa: F401
from safetensors.torch import load_file
from tiny import assert_exact, ours, tokens
from transformers import AutoModelForCausalLM

import exaone_ernie
from exaone_ernie.cli import main
from exaone_ernie.hub_upload.build import build

pytestmark = pytest.mark.usefixtures("no_grad")
KINDS = ["built", "saved", "quantised"]
MINE = {"notes.txt": b"mine", "evaluate.py": b"import json\n"}


@pytest.fixture
def format_1(tmp_path, without_numba):
    """Tiny repos as version 0.1 wrote them, and the last logits that it computed from them."""
    with tarfile.open(Path(__file__).parents[1] / "data" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def assert_gives_its_logits(model, folder, kind):
    assert_exact(model(tokens(1, 20)).logits[0, -3:], load_file(folder / "logits.safetensors")[kind])


def remote(repo):
    return AutoModelForCausalLM.from_pretrained(repo, trust_remote_code=True, dtype=torch.float32, backend="torch")


def assert_renewed(after, before):
    code = {name for name in after if name.endswith(".py") and name not in MINE}
    assert all(name.startswith("exaone_ernie_") for name in code)
    kept = {name for name in before if name in MINE or not name.endswith(".py")}
    assert after.keys() - code == kept
    assert all(after[name] == before[name] for name in kept - {"config.json", "README.md"})
    configs = [json.loads(files["config.json"]) | {"auto_map": None} for files in (after, before)]
    assert configs[0] == configs[1]


@pytest.mark.parametrize("kind", KINDS)
def test_an_old_repo_loads_and_is_renewed_in_its_folder(format_1, kind):
    repo = format_1 / kind
    assert_gives_its_logits(ours(repo, backend="torch"), format_1, kind)
    assert_gives_its_logits(remote(repo), format_1, kind)
    for name, content in MINE.items():
        (repo / name).write_bytes(content)
    if kind != "saved":
        (repo / "README.md").write_text((repo / "README.md").read_text() + "\nMy own words.\n")
    before, weights = contents(repo), (repo / "model.safetensors").stat().st_ino

    assert main(["verify", str(repo), "--code-only"]) == 1
    assert main(["renew", str(repo)]) == main(["verify", str(repo), "--code-only"]) == 0
    after = contents(repo)
    assert_renewed(after, before)
    assert (repo / "model.safetensors").stat().st_ino == weights
    if kind != "saved":
        card = after["README.md"].decode()
        assert card.count("## Usage") == card.count("My own words.") == 1 and "[exaone_ernie_model.py]" in card
    assert_gives_its_logits(remote(repo), format_1, kind)
    assert main(["renew", str(repo)]) == 0 and contents(repo) == after


def test_a_hub_repo_is_renewed_in_one_commit_that_moves_no_weights(hub, format_1):
    repo = hub.add("alice/old", format_1 / "quantised")
    repo.commit(repo.files | MINE)
    before = repo.files
    assert main(["renew", "alice/old"]) == main(["renew", "alice/old"]) == 0
    assert_renewed(repo.files, before)
    assert len(repo.commits) == 3 and not hub.uploaded and "model.safetensors" not in hub.downloaded
    assert main(["verify", "alice/old", "--code-only"]) == 0
    assert_gives_its_logits(remote("alice/old"), format_1, "quantised")


def test_old_files_stay_if_the_users_code_needs_them(format_1):
    repo = format_1 / "built"
    (repo / "reward.py").write_text("from .spans import Spans\n")
    pointers = json.loads((repo / "config.json").read_bytes())["auto_map"]
    edit_json(repo / "config.json", auto_map=pointers | {"AutoModelForSequenceClassification": "reward.Reward"})
    assert main(["renew", str(repo)]) == 0
    assert (repo / "spans.py").exists() and not (repo / "cache.py").exists()
    assert "reward.Reward" in (repo / "config.json").read_text()


def test_renewing_only_the_auto_map_keeps_the_code(source, tmp_path):
    repo = build(source, tmp_path / "repo")
    before, pointers = contents(repo), json.loads((repo / "config.json").read_bytes())["auto_map"]
    edit_json(repo / "config.json", auto_map={"AutoModel": pointers["AutoModel"]})
    assert main(["renew", str(repo)]) == 0 and contents(repo) == before


def test_a_save_keeps_the_users_own_auto_classes(source, tmp_path):
    repo, mine = build(source, tmp_path / "repo"), {"AutoModelForSequenceClassification": "reward.Reward"}
    pointers = json.loads((repo / "config.json").read_bytes())["auto_map"] | mine
    edit_json(repo / "config.json", auto_map=pointers)
    ours(repo).save_pretrained(repo)
    assert json.loads((repo / "config.json").read_bytes())["auto_map"] == pointers


@pytest.mark.parametrize("age", ["old", "new"])
def test_edited_code_is_not_replaced(format_1, source, capsys, age):
    repo = format_1 / "saved" if age == "old" else build(source, format_1 / "new")
    edited = repo / ("cache.py" if age == "old" else "exaone_ernie_cache.py")
    edited.write_text(edited.read_text() + "# my change\n")
    before = contents(repo)
    assert f"{edited.name} was edited" in refusal(capsys, "renew", repo)
    assert contents(repo) == before


def test_a_repo_without_our_code_is_left_alone(source, capsys):
    assert "no code of ours" in refusal(capsys, "renew", source)


CHANGES = {
    "exaone_ernie_ops.py": lambda repo: (repo / "exaone_ernie_ops.py").write_text("raise SystemExit('it ran')"),
    "exaone_ernie_hf.py": lambda repo: (repo / "exaone_ernie_hf.py").unlink(),
    "auto_map": lambda repo: edit_json(repo / "config.json", auto_map={"AutoModelForCausalLM": "other.Model"}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_verify_names_what_is_not_the_releases_without_running_it(source, tmp_path, capsys, change):
    repo = build(source, tmp_path / "repo")
    assert main(["verify", str(repo), "--code-only"]) == 0 and "byte for byte" in capsys.readouterr().out
    CHANGES[change](repo)
    assert main(["verify", str(repo), "--code-only"]) == 1 and change in capsys.readouterr().out


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"exaone-ernie {exaone_ernie.__version__}\n"
    assert exaone_ernie.__version__ == version("exaone-ernie")
