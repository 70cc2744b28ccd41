import json

import pytest
import torch
from tiny import ERNIE, MOE, assert_exact, ours, tiny_config, tokens

from exaone_ernie import demo, measure, subjects
from exaone_ernie.cli import main
from exaone_ernie.hub_upload.random_weights import published_config


def test_demo_says_that_it_uses_the_stand_in_and_streams_its_answer(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(demo, "DEFAULT", str(tmp_path / "refused"))
    assert main(["demo", "--prompt", "What is the capital of France?", "--max-new-tokens", "9"]) == 0
    out = capsys.readouterr().out
    for part in ("did not provide", "Using a stand-in", "FlashErnie4_5_MoeForCausalLM", "Paris", "times as fast"):
        assert part in out


def test_bench_reports_ours_stock_and_the_limit(checkpoint, monkeypatch, capsys):
    monkeypatch.setattr("exaone_ernie.bench.peak_in_own_process", lambda is_stock, *_: 2_000_000 + 1_000_000 * is_stock)
    command = [
        "bench",
        str(checkpoint(MOE)),
        "--layers",
        "2",
        "--prompt-tokens",
        "8",
        "--new-tokens",
        "3",
        "--rounds",
        "1",
    ]
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["layers"], report["random_weights"], report["stock"]["peak_bytes"]) == (2, False, 3_000_000)
    assert all(report[row][phase] > 0 for row in ("ours", "stock", "limit") for phase in ("prefill", "decode"))
    assert main(command) == 0 and "ours / stock" in capsys.readouterr().out


def test_drawn_weights_are_those_of_the_written_checkpoint_and_stock_shares_them(checkpoint, monkeypatch, no_grad):
    monkeypatch.setattr(subjects, "published_config", lambda name, layers: tiny_config(name))
    model, ids = subjects.load_subject(MOE, None, torch.float32, torch.device("cpu")), tokens(1, 9)
    twin = subjects.stock_twin(model)
    assert type(twin).__name__ == "Ernie4_5_MoeForCausalLM"
    assert twin.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()
    for subject in (model, twin):
        assert_exact(subject(ids).logits, ours(checkpoint(MOE))(ids).logits)


@pytest.mark.parametrize(("name", "gigabytes"), [(ERNIE, 0.72), (MOE, 6.7)])
def test_bytes_read_for_a_token(name, gigabytes):
    settings = published_config(name)
    with torch.device("meta"):
        model = subjects.causal_lm_class(settings)._from_config(subjects.parse_config(settings), dtype=torch.bfloat16)
    assert measure.bytes_per_token(model) / 1e9 == pytest.approx(gigabytes, rel=0.01)
