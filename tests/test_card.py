import json
import re
import sys

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from mock_hub import edit_json, make_source, one_thread, refusal, source_fixture  # noqa: F401
from tiny import ERNIE, HYBRID, MOE

from exaone_ernie.hub_upload.build import build
from exaone_ernie.hub_upload.repo import Repo
from exaone_ernie.hub_upload.verify import verify
from exaone_ernie.modeling import backend

pytestmark = pytest.mark.usefixtures("one_thread")


def card_of(source):
    return ModelCard(Repo.of(source).written_files()["README.md"])


def test_metadata_and_sections(checkpoint, tmp_path):
    source = make_source(checkpoint(HYBRID), tmp_path / "EXAONE-tuned")
    header = "base_model: [LGAI-EXAONE/EXAONE-4.0-32B, /home/someone/base]\nlanguage: [ko, no]\nlicense: mit\ntags: ~"
    (source / "README.md").write_text(f"---\n{header}\n---\nTuned.", encoding="utf-8-sig", newline="\r\n")
    card = card_of(source)
    assert card.data.to_dict() == {
        "base_model": ["LGAI-EXAONE/EXAONE-4.0-32B"],
        "language": ["ko", "no"],
        "library_name": "transformers",
        "license": "other",
        "license_name": "exaone",
        "license_link": "LICENSE",
        "model_name": "EXAONE-tuned",
        "pipeline_tag": "text-generation",
        "tags": ["exaone4", "custom_code", "exaone-ernie"],
    }
    assert re.findall("^## (.*)", card.text, re.MULTILINE) == ["Usage", "Architecture", "The code", "Licence"]
    for fact in ("16 tokens, in 3 of the layers", "no commercial use", "not run the CUDA path", "(SOURCE_CARD.md)"):
        assert fact in card.text


def test_the_card_describes_the_new_config(checkpoint):
    repo = Repo.of(checkpoint(MOE))
    repo.base_model = "baidu/ERNIE-4.5-21B-A3B-PT"
    groups = {"group_0": {"weights": {"num_bits": 4}}}
    repo.settings["quantization_config"] = {"quant_method": "compressed-tensors", "config_groups": groups}
    card = ModelCard(repo.written_files()["README.md"])
    assert (card.data.base_model_relation, card.data.license) == ("quantized", "apache-2.0")
    assert "4-bit weights" in card.text and "3 chosen of 8, 2 shared" in card.text


def test_foreign_text_stays_text(checkpoint, tmp_path):
    name, licence = "<b>*a*_b_ {{ 7 * 7 }} [c](d) `e`", "<img src=x>\n# f"
    source = make_source(checkpoint(ERNIE), tmp_path / name)
    original = f"---\nlicense: other\nlicense_name: {json.dumps(licence)}\n---\n<script>{{{{ 7 * 7 }}}}\n```python\n"
    (source / "README.md").write_text(original)
    files = Repo.of(source).written_files()
    assert files["SOURCE_CARD.md"] == original and "<script>" not in files["README.md"]
    html = MarkdownIt().render(ModelCard(files["README.md"]).text)
    assert "<h1>&lt;b&gt;*a*_b_ {{ 7 * 7 }} [c](d) `e`</h1>" in html and "&lt;img src=x&gt; # f." in html


def test_a_broken_source_card_or_base_model_is_named(source, tmp_path, capsys):
    assert "--base-model" in refusal(capsys, "build", source, tmp_path / "out", "--base-model", "../base")
    (source / "README.md").write_text("---\ntags: [a\n---\n")
    assert "README.md is not valid YAML" in refusal(capsys, "build", source, tmp_path / "out")


@pytest.mark.parametrize("kind", ["chat", "no template", "classifier"])
def test_the_snippet_runs(source, tmp_path, monkeypatch, capsys, kind):
    if kind == "no template":
        (source / "chat_template.jinja").unlink()
    elif kind == "classifier":
        edit_json(source / "config.json", architectures=["Ernie4_5ForSequenceClassification"])
    monkeypatch.setitem(sys.modules, "numba", None)  # a new copy of the kernels would be compiled anew
    monkeypatch.chdir(build(source, tmp_path / "out"))
    card, names = ModelCard.load("README.md"), {}
    exec(re.search("```python\n(.*?)```", card.text, re.DOTALL)[1], names)
    head = "SequenceClassification" if kind == "classifier" else "CausalLM"
    assert type(names["model"]).__name__ == f"FlashErnie4_5For{head}" and capsys.readouterr().out
    assert card.data.pipeline_tag == ("text-classification" if kind == "classifier" else "text-generation")
    assert ("messages" in names) == (kind == "chat")


def test_figures_are_shown_only_for_the_weights_and_config_that_were_measured(source, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(backend, "kernels_for", lambda device: "left out of this test")
    report = tmp_path / "report.json"
    assert verify(source, prompt_tokens=8, new_tokens=4, report_file=report) == 0
    assert "## Verification" not in card_of(source).text
    out = build(source, tmp_path / "out", verification=report)
    figure = f"{json.loads(report.read_bytes())['rows'][0]['rms_error']:.2e}"
    assert figure in ModelCard.load(out / "README.md").text and figure in card_of(out).text

    config = (out / "config.json").read_bytes()
    edit_json(out / "config.json", rms_norm_eps=0.1)
    assert "## Verification" not in card_of(out).text
    (out / "config.json").write_bytes(config)
    shard = next(out.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-2] + b"\1\1")
    assert "## Verification" not in card_of(out).text and "verification.json" not in Repo.of(out).written_files()
    assert "other weights" in refusal(capsys, "build", out, tmp_path / "again", "--verification", report)
