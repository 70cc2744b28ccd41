"""An adapter that lies beside full weights, or alone, under each command."""

import io
import json
import shutil
import sys

import pytest
import torch
from mock_hub import contents, edit_json, hub_fixture, make_tokenizer, refusal, source_fixture  # noqa: F401
from peft import LoraConfig, get_peft_model
from tiny import assert_exact, ours, stock, tokens
from transformers import AutoModelForCausalLM

from exaone_ernie.cli import main
from exaone_ernie.hub_upload.build import build
from exaone_ernie.hub_upload.push import push
from exaone_ernie.hub_upload.verify import verify

REPO, IDS = "alice/tiny", tokens(1, 9)
SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def tuned(source, tmp_path):
    """The model with its adapter, which is saved in `adapter` and beside the weights in `both`."""
    torch.manual_seed(0)
    model = get_peft_model(stock(source), LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    shutil.copytree(tmp_path / "adapter", shutil.copytree(source, tmp_path / "both"), dirs_exist_ok=True)
    assert (model(IDS).logits - stock(source)(IDS).logits).abs().max() > 0.1
    return model


@pytest.mark.parametrize("is_ours", [False, True], ids=["stock", "ours"])
def test_build_and_push_carry_the_adapter(hub, tuned, source, tmp_path, is_ours):
    built = build(tmp_path / "both", tmp_path / "built")
    assert push(tmp_path / "both", REPO) == push(built, REPO) == push(REPO, REPO)
    assert contents(build(built, tmp_path / "again")) == contents(built)
    assert " peft\n" in (built / "README.md").read_text("utf-8")
    wanted = tuned(IDS).logits
    source.rename(tmp_path / "gone")  # the base that the adapter names
    for repo in (built, REPO):
        model = AutoModelForCausalLM.from_pretrained(repo, trust_remote_code=is_ours, dtype=torch.float32)
        assert type(model).__name__.startswith("Flash") == is_ours
        assert_exact(model(IDS).logits, wanted)


def test_an_adapter_leaves_a_repo_only_by_force(hub, tuned, source, tmp_path, capsys):
    push(tmp_path / "both", REPO)
    assert WEIGHTS in refusal(capsys, "push", source, REPO)
    push(source, REPO, force=True)
    assert hub.repos[REPO].files.keys().isdisjoint({SETTINGS, WEIGHTS})


def test_an_adapter_that_would_not_work_is_refused(hub, tuned, source, tmp_path, capsys):
    both, out = tmp_path / "both", tmp_path / "out"
    assert "it is a PEFT adapter" in refusal(capsys, "build", tmp_path / "adapter", out)
    assert SETTINGS in refusal(capsys, "quantize", both, out, "--bits", 8)
    hub.add("bob/both", both)
    assert "not the weights beside it" in refusal(capsys, "push", "bob/both", REPO)
    (both / WEIGHTS).rename(both / "adapter_model.bin")
    assert f"has no {WEIGHTS}" in refusal(capsys, "build", both, out)
    edit_json(both / SETTINGS, peft_type="PROMPT_TUNING", num_virtual_tokens=4)
    assert "learned prompts" in refusal(capsys, "build", both, out)


def test_an_adapter_is_not_passed_over_for_want_of_peft(tuned, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("exaone_ernie.hub_upload.adapters.is_peft_available", lambda: False)
    assert "pip install peft" in refusal(capsys, "verify", tmp_path / "both")
    with pytest.raises(ImportError, match="pip install peft"):
        ours(tmp_path / "both")


def test_the_package_loads_an_adapter(hub, tuned, source, tmp_path):
    hub.add("bob/base", source)
    remote = shutil.copytree(tmp_path / "adapter", tmp_path / "remote")
    edit_json(remote / SETTINGS, base_model_name_or_path="bob/base")
    hub.add("bob/adapter", remote)
    for place in (tmp_path / "adapter", tmp_path / "both", "bob/adapter"):
        assert_exact(ours(place)(IDS).logits, tuned(IDS).logits)


def test_chat_answers_with_the_adapter_and_its_bases_tokenizer(tuned, tmp_path, monkeypatch, capsys):
    tokenizer = make_tokenizer()
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    ids = torch.tensor([inputs["input_ids"]])
    wanted = tokenizer.decode(tuned.generate(ids, max_new_tokens=12)[0, ids.shape[1] :])
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi"))
    assert main(["chat", str(tmp_path / "adapter"), "--max-new-tokens", "12", "--dtype", "float32"]) == 0
    assert capsys.readouterr().out == wanted.removesuffix("</s>").rstrip("\ufffd") + "\n"


def test_verified_figures_are_tied_to_the_adapter(tuned, source, tmp_path, capsys):
    report = tmp_path / "report.json"
    assert verify(tmp_path / "both", "float32", prompt_tokens=8, new_tokens=2, report_file=report) == 0
    assert WEIGHTS in json.loads(report.read_bytes())["sha256"]
    assert "other weights" in refusal(capsys, "build", source, tmp_path / "out", "--verification", report)
