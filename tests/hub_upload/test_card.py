import json
import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from mock_hub import contents, edit_json, hub_fixture, make_source, one_thread, refusal, source_fixture  # noqa: F401
from tiny import ERNIE, HYBRID, MOE

from exaone_ernie.hub_upload.build import build
from exaone_ernie.hub_upload.card_text import Card
from exaone_ernie.hub_upload.push import push
from exaone_ernie.hub_upload.repo import Repo
from exaone_ernie.hub_upload.verify import verify
from exaone_ernie.modeling.engine import engine

REPO = "alice/tiny"
METADATA = "inference: false\nmodel-index:\n- name: Tuned\n  results: []\nwidget:\n- text: no\n"
# Before, inside and after the generated part.
NOTES = ["*A banner.*", "## Results", "```python\nfirst = 1\n\nsecond = 2\n```", "Ask 영희 for more."]
pytestmark = pytest.mark.usefixtures("one_thread")


def card_of(source):
    return ModelCard(Repo.of(source).written_files()["README.md"])


def annotated(card):
    header, body = card.split("\n---\n", 1)
    body = body.replace("## Licence", f"{NOTES[1]}\n\n{NOTES[2]}\n\n## Licence")
    return f"{header}\n{METADATA}---\n{NOTES[0]}\n{body}{NOTES[3]}\n"


def assert_annotated(card):
    assert [card.count(note) for note in (*NOTES, "## Usage", "pip install")] == [1] * 6
    assert card.index(NOTES[0]) < card.index("## Usage")
    assert sorted(NOTES, key=card.index) == NOTES
    assert METADATA.replace("no", "'no'").splitlines() == [
        line for line in card.splitlines() if line.replace("'", "") in METADATA.splitlines()
    ]


def test_what_the_user_adds_to_a_built_card_survives_build_and_push(hub, source, tmp_path):
    card = build(source, tmp_path / "built") / "README.md"
    card.write_text(annotated(card.read_text("utf-8")), "utf-8", newline="\r\n")
    once = build(card.parent, tmp_path / "once")
    assert_annotated((once / "README.md").read_text("utf-8"))
    assert contents(build(once, tmp_path / "twice")) == contents(once)
    assert push(card.parent, REPO) == push(card.parent, REPO) == push(source, REPO)
    assert_annotated(hub.repos[REPO].files["README.md"].decode())


def test_what_the_user_adds_on_the_hub_survives_a_push(hub, source, tmp_path):
    push(source, REPO)
    repo = hub.repos[REPO]
    card = annotated(repo.files["README.md"].decode()).replace("license: apache-2.0", "license: mit")
    repo.commit(repo.files | {"README.md": card.encode()})
    assert push(build(source, tmp_path / "built"), REPO) == push(source, REPO) == push(REPO, REPO)
    assert_annotated(card := repo.files["README.md"].decode())
    assert ModelCard(card).data.license == "mit"


def test_an_owners_own_card_stays_on_the_page(hub, source, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/README.md").write_text("---\ntags: [mine]\nextra_gated_prompt: Agree\n---\n# Mine\n\n\nHello.\n")
    repo = hub.add(REPO, tmp_path / "own")
    assert push(source, REPO) == push(source, REPO)
    card = ModelCard(repo.files["README.md"].decode())
    assert card.text.lstrip().startswith("# Mine\n\n\nHello.\n") and "## Usage" in card.text
    assert card.data.tags[:2] == ["mine", "tiny"] and card.data.extra_gated_prompt == "Agree"
    assert repo.files["SOURCE_CARD.md"] == (source / "README.md").read_bytes()


def test_another_sources_card_does_not_erase_the_earlier_one(hub, source):
    repo, earlier = hub.add(REPO, source), (source / "README.md").read_bytes()
    push(REPO, REPO)
    (source / "README.md").write_text("Written by a trainer.")
    assert push(source, REPO) == push(source, REPO)
    assert repo.files["SOURCE_CARD.md"] == b"Written by a trainer." and earlier in repo.files.values()


def test_a_card_rewritten_from_scratch_does_not_displace_the_sources(source, tmp_path):
    built = build(source, tmp_path / "built")
    (built / "README.md").write_text("All mine.\n")
    out = build(built, tmp_path / "out")
    assert "All mine." in (out / "README.md").read_text("utf-8")
    assert (out / "SOURCE_CARD.md").read_bytes() == (source / "README.md").read_bytes()


@pytest.mark.parametrize("name", ["ernie-0.1.md", "exaone-0.1.md"])
def test_a_card_of_the_first_release_keeps_just_the_users_text(source, name):
    old = (Path(__file__).parents[1] / "data" / name).read_text("utf-8")
    assert (Card.parse(old).above, Card.parse(old).below) == ("", "")
    edited = annotated(old.replace("what ran.", "what ran. It is quick.")).replace(NOTES[0], NOTES[0] + "\n")
    (source / "README.md").write_text(edited, "utf-8")
    assert_annotated(card := Repo.of(source).written_files()["README.md"])
    assert "It is quick." in card


def test_the_generated_part_can_be_replaced_alone(source):
    old = annotated(Repo.of(source).written_files()["README.md"])
    new = Card.parse(old).around("First.", ["a b.py"])
    assert new.startswith(old[: old.index(NOTES[0])]) and "## Usage" not in new
    assert all(note in new for note in NOTES) and Card.parse(new).files == {"a b.py"}
    assert Card.parse(Card.parse(new).around("Second.", [])).around("First.", ["a b.py"]) == new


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


@pytest.mark.parametrize("kind", ["chat", "no template", "no default template", "classifier"])
def test_the_snippet_runs(source, tmp_path, monkeypatch, capsys, without_numba, kind):
    edit_json(source / "tokenizer_config.json", model_input_names=["input_ids", "token_type_ids"])
    if kind == "no template":
        (source / "chat_template.jinja").unlink()
    elif kind == "no default template":
        (source / "additional_chat_templates").mkdir()
        (source / "chat_template.jinja").rename(source / "additional_chat_templates/tool_use.jinja")
    elif kind == "classifier":
        edit_json(source / "config.json", architectures=["Ernie4_5ForSequenceClassification"])
    monkeypatch.chdir(build(source, tmp_path / "out"))
    card, names = ModelCard.load("README.md"), {}
    exec(re.search("```python\n(.*?)```", card.text, re.DOTALL)[1], names)
    head = "SequenceClassification" if kind == "classifier" else "CausalLM"
    assert type(names["model"]).__name__ == f"FlashErnie4_5For{head}" and capsys.readouterr().out
    assert card.data.pipeline_tag == ("text-classification" if kind == "classifier" else "text-generation")
    assert "numba" in re.search("pip install .*", card.text)[0]
    assert ("messages" in names) == (kind == "chat")


def test_figures_are_shown_only_for_the_weights_and_config_that_were_measured(source, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(engine, "kernels_for", lambda device: "left out of this test")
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
