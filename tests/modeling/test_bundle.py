"""The published files: few, named, sealed, and the code that runs."""

import ast
import re
from importlib import import_module

import pytest
import torch
from tiny import ERNIE, FAMILIES, HYBRID, MOE, greedy, left_padded, stock, tiny_config, tokens
from transformers import AutoModelForCausalLM

import exaone_ernie
from exaone_ernie.hub_upload.build import build
from exaone_ernie.hub_upload.families import parse_config
from exaone_ernie.modeling import bundle
from exaone_ernie.modeling.checkpoint.code import is_unedited


def published(name):
    return bundle.code_files(parse_config(tiny_config(name)))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_repo_has_few_files_each_with_our_name_version_and_licence(checkpoint, tmp_path, name):
    repo = build(checkpoint(name), tmp_path / "repo")
    files = sorted(repo.glob("*.py"))
    assert 0 < len(files) <= 14
    for path in files:
        text = path.read_text(encoding="utf-8")
        assert path.name.startswith("exaone_ernie_") and is_unedited(path.read_bytes())
        assert text.startswith(f"# exaone-ernie {exaone_ernie.__version__}\n") and "Apache License" in text[:400]
        assert not is_unedited(path.read_bytes() + b"#")
        assert not is_unedited(path.read_bytes().replace(b"\n", b"\nimport mine\n", 1))
    listed = re.findall(r"^\| \[(\S+\.py)\]", (repo / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert listed == list(published(name)) and sorted(listed) == [path.name for path in files]


def test_a_family_gets_only_what_it_can_use():
    def classes(name):
        return " ".join(re.findall(r"^class (\w+)", "\n".join(published(name).values()), re.MULTILINE))

    assert re.search("Expert", classes(MOE)) and not re.search("Exaone|Ernie4_5[A-Z]", classes(MOE))
    assert not re.search("Expert|Router|Moe|Multi|Ernie", classes(HYBRID))
    assert not re.search("Expert|Router|Moe|Multi|Exaone", classes(ERNIE))


def test_shared_code_has_no_switch_on_the_family():
    for name, text in published(ERNIE).items():
        assert not re.search(r'model_type (==|in|!=)|moe_k|"exaone4"|"ernie4_5', text), name


def test_comments_come_along():
    assert "# a CPU thread streams one head at a time" in published(ERNIE)["exaone_ernie_cache.py"]


def test_the_reading_order_and_the_notes_on_disk_and_native_code_are_true():
    files = published(MOE)
    for part, notes in bundle.PARTS.items():
        text = files[bundle.file_name(part)]
        earlier = list(bundle.PARTS)[: list(bundle.PARTS).index(part)]
        imported = set(re.findall(r"from \.exaone_ernie_(\w+) import", text))
        assert imported.intersection(earlier) <= ({"ops"} if part in ("cpu", "cuda") else set())
        names = {getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(ast.parse(text))}
        is_native = bool(names & {"ctypes", "cfunc", "triton"})
        touches_disk = bool(names & {"safe_open", "read_bytes", "read_text", "write_text", "cached_file", "shutil"})
        assert is_native == (notes.native_code != "no"), part
        assert touches_disk <= (notes.disk != "no"), part


@pytest.mark.parametrize("addition", ["def bucket(): ...", "from math import floor as bucket", "sum = 3"])
def test_a_name_collision_stops_the_bundler(monkeypatch, addition):
    read = bundle.read_source
    monkeypatch.setattr(bundle, "read_source", lambda path: read(path) + f"\n{addition}\n" * path.endswith("/pieces"))
    modules = [module for module in bundle.reachable("modeling/cache/kv_cache") if module.part == "cache"]
    with pytest.raises(NameError, match="would call both"):
        bundle.bundled("cache", modules)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_published_code_runs_on_its_own_kernels(checkpoint, tmp_path, name):
    """`test_build.py` runs it without Numba."""
    repo, batch = build(checkpoint(name), tmp_path / "repo"), left_padded([tokens(20), tokens(5, seed=1)])
    model = AutoModelForCausalLM.from_pretrained(repo, trust_remote_code=True, dtype=torch.float32)
    assert type(model).__module__.endswith(".exaone_ernie_model")
    assert torch.equal(greedy(model, **batch), greedy(stock(checkpoint(name)), **batch))
    assert model.last_backend == ("numba", "numba", None)
    model.save_pretrained(tmp_path / "saved")
    assert {path.name: path.read_text(encoding="utf-8") for path in tmp_path.glob("saved/*.py")} == published(name)


def test_the_published_triton_kernels_import(checkpoint, tmp_path):
    pytest.importorskip("triton")
    model = AutoModelForCausalLM.from_pretrained(build(checkpoint(MOE), tmp_path / "repo"), trust_remote_code=True)
    kernels = import_module(type(model).__module__.replace("exaone_ernie_model", "exaone_ernie_cuda"))
    assert kernels.CudaOps.name == "triton" and kernels.CudaExpertOps
