import json

import pytest
import torch
from tiny import ERNIE, MOE, assert_exact, ours, tiny_config, tokens

from exaone_ernie import bench, demo, measure, subjects
from exaone_ernie.cli import main
from exaone_ernie.hub_upload.random_weights import published_config


def test_demo_says_that_it_uses_the_stand_in_and_streams_its_answer(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(demo, "DEFAULT", str(tmp_path / "refused"))
    monkeypatch.setattr(demo, "STAND_IN_SIZE", "135M")
    assert main(["demo", "--prompt", "What is the capital of France?", "--max-new-tokens", "9"]) == 0
    out = capsys.readouterr().out
    for part in ("did not provide", "Using a stand-in", "FlashErnie4_5ForCausalLM", "Paris", "tokens a pass"):
        assert part in out


def test_bench_reports_ours_stock_and_the_limit(checkpoint, capsys):
    sizes = ["--layers", "2", "--prompt-tokens", "8", "--new-tokens", "3", "--rounds", "1"]
    assert main(["bench", str(checkpoint(MOE)), "--device", "cpu", *sizes, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["layers"], report["random_weights"]) == (2, False)
    assert all(
        report[row][phase] > 0 for row in ("ours", "drafted", "stock", "limit") for phase in ("prefill", "decode")
    )
    # A process with torch takes over 100 MB. This one's peak also holds the bandwidth probe's gigabyte.
    peaks = [report[row]["peak_bytes"] for row in ("ours", "stock")]
    assert all(100e6 < peak < measure.peak_memory(torch.device("cpu")) - 500e6 for peak in peaks)
    assert f"{peaks[1] / 1e6:.0f}\nours / stock" in bench.table(report)


def test_drawn_weights_are_those_of_the_written_checkpoint_and_stock_shares_them(checkpoint, monkeypatch, no_grad):
    monkeypatch.setattr(subjects, "published_config", lambda name, layers: tiny_config(name))
    model, ids = subjects.load_subject(MOE, None, torch.float32, torch.device("cpu")), tokens(1, 9)
    twin = subjects.stock_twin(model)
    assert type(twin).__name__ == "Ernie4_5_MoeForCausalLM"
    assert twin.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()
    for subject in (model, twin):
        assert_exact(subject(ids).logits, ours(checkpoint(MOE))(ids).logits)


def test_the_gemm_probe_times_nothing_but_a_product():
    probe = measure.gemm_probe(torch.device("cpu"))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        probe()
    ops = {event.name for event in profile.events()}
    assert "aten::mm" in ops and not ops & {"aten::copy_", "aten::clone", "aten::contiguous"}


@pytest.mark.parametrize(("name", "gigabytes"), [(ERNIE, 0.72), (MOE, 6.7)])
def test_bytes_read_for_a_token(name, gigabytes):
    settings = published_config(name)
    with torch.device("meta"):
        model = subjects.causal_lm_class(settings)._from_config(subjects.parse_config(settings), dtype=torch.bfloat16)
    assert measure.bytes_per_token(model) / 1e9 == pytest.approx(gigabytes, rel=0.01)
