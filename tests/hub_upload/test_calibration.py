"""Calibrated rounding is more faithful than plain rounding, in the same format."""

import pytest
import torch
from mock_hub import make_source, make_tokenizer, refusal
from tiny import ERNIE, FAMILIES, MOE, assert_same_tensors, greedy, ours, stored_tensors, tokens
from transformers import AutoTokenizer

from exaone_ernie.cli import main
from exaone_ernie.hub_upload import calibration, calibration_text
from exaone_ernie.hub_upload.quantize import quantize
from exaone_ernie.hub_upload.rounding import rounded

pytestmark = pytest.mark.usefixtures("no_grad")
TEXT = "".join(f"Line {i}: 하늘은 파랗다, 天空是蓝色的.\n" for i in range(40))


@pytest.fixture(autouse=True)
def little_text(monkeypatch):
    monkeypatch.setattr(calibration_text, "ROWS", 24)
    monkeypatch.setattr(calibration_text, "NEW_TOKENS", 24)


@pytest.mark.parametrize("most_columns", [4096, 200])
def test_errors_are_made_up_for_and_spare_the_largest_inputs(monkeypatch, most_columns):
    monkeypatch.setattr(calibration, "MOST_COLUMNS", most_columns)
    draw = torch.Generator().manual_seed(0)
    weight, mixing = torch.randn(200, 320, generator=draw), torch.randn(40, 320, generator=draw)
    seen, unseen = (
        torch.randn(3000, 40, generator=draw) @ mixing + torch.randn(3000, 320, generator=draw) for _ in "su"
    )
    seen[:, 7] = 0  # an input that calibration never met
    matrices = rounded(weight, 4, 32, calibration.feedback_from(seen, 32)), rounded(weight, 4, 32)
    calibrated, plain = ((unseen @ (matrix.dense(torch.float32) - weight).T).square().mean() for matrix in matrices)
    assert calibrated < 0.5 * plain


def test_on_trained_weights_the_divergence_falls(stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration_text, "NEW_TOKENS", 96)
    tokenizer, model = AutoTokenizer.from_pretrained(stand_in), ours(stand_in, torch.bfloat16)
    chat = [{"role": "user", "content": "How do rivers shape a valley?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    ids = greedy(model, prompt, 200, repetition_penalty=1.2)
    folders = stand_in, quantize(stand_in, tmp_path / "default", 4), quantize(stand_in, tmp_path / "fast", 4, fast=True)
    exact, *others = (ours(folder, torch.bfloat16)(ids).logits.float().log_softmax(-1) for folder in folders)
    calibrated, plain = ((exact.exp() * (exact - other)).sum(-1).mean() for other in others)
    assert calibrated < 0.8 * plain


@pytest.mark.parametrize("name", FAMILIES)
def test_it_changes_only_the_rounding_and_leaves_the_callers_random_stream(checkpoint, tmp_path, said, name):
    source, state = make_source(checkpoint(name), tmp_path / "source"), torch.get_rng_state()
    got, again = (stored_tensors(quantize(source, tmp_path / out, 4)) for out in ("first", "second"))
    plain = stored_tensors(quantize(source, tmp_path / "fast", 4, fast=True))
    assert_same_tensors(got, again)
    assert {k: (t.shape, t.dtype) for k, t in got.items()} == {k: (t.shape, t.dtype) for k, t in plain.items()}
    changed = [key for key in got if not torch.equal(got[key], plain[key])]
    assert all(key.endswith(("_packed", "_scale")) for key in changed)
    assert any(".experts." in key for key in changed) == (name == MOE) and any("o_proj" in key for key in changed)
    assert torch.equal(state, torch.get_rng_state()) and not said
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fast", "first", "second", "source"]


@pytest.mark.parametrize("is_stacked", [False, True])
def test_an_expert_that_few_tokens_reach_is_rounded_plainly(checkpoint, tmp_path, is_stacked):
    model = ours(checkpoint(MOE), "auto")
    model.model.layers[1].mlp.gate.moe_statics.e_score_correction_bias[0, :2] += torch.tensor([-9.0, 9.0])
    model.save_pretrained(tmp_path / "source", save_original_format=not is_stacked)
    got, plain = (stored_tensors(quantize(tmp_path / "source", tmp_path / str(f), 4, fast=f)) for f in (False, True))
    idle, busy = (f"model.layers.1.mlp.experts.{i}.up_proj.weight_packed" for i in range(2))
    assert torch.equal(got[idle], plain[idle]) and not torch.equal(got[busy], plain[busy])
    assert ours(tmp_path / "False")(tokens(1, 5)).logits.isfinite().all()


def test_a_file_gives_one_result_however_it_was_saved(checkpoint, tmp_path, capsys):
    source, results = make_source(checkpoint(ERNIE), tmp_path / "source"), []
    for i, content in enumerate([TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig"), TEXT.encode("utf-16")]):
        (file := tmp_path / f"{i}.txt").write_bytes(content)
        assert main(["quantize", str(source), str(tmp_path / str(i)), "--bits", "4", "--calibration", str(file)]) == 0
        results.append(stored_tensors(tmp_path / str(i)))
        assert_same_tensors(results[-1], results[0])
    assert "Calibrating: 100%" in (printed := capsys.readouterr().err) and "Writing calibration" not in printed


def test_a_file_that_cannot_serve_is_refused(checkpoint, tmp_path, capsys):
    source, file = make_source(checkpoint(ERNIE), tmp_path / "source"), tmp_path / "text.txt"

    def cause(model, content, *options):
        file.write_bytes(content)
        return refusal(capsys, "quantize", model, tmp_path / "out", "--calibration", file, *options or ("--bits", 4))

    assert "has 5 tokens" in cause(source, b"Hello")
    assert "neither UTF-8" in cause(source, TEXT[:17].encode("cp949"))
    assert "no tokenizer" in cause(checkpoint(ERNIE), TEXT.encode())
    assert "only to --bits 4" in cause(source, TEXT.encode(), "--bits", 8)
    assert not (tmp_path / "out").exists()


def test_the_text_starts_in_the_users_turn_and_in_the_tokenizers_languages():
    tokenizer = make_tokenizer()
    starts = [tokenizer.decode(ids) for ids in calibration_text._starts(tokenizer)]
    assert "[user]Write" in starts and all(start.isascii() for start in starts)
    tokenizer.add_tokens(["다음"])
    assert "[user]다음" in map(tokenizer.decode, calibration_text._starts(tokenizer))
