import shutil

import pytest
import torch
from huggingface_hub import HfApi, ModelCard
from mock_hub import (
    ROUND_TRIP,
    TEMPLATE,
    MockRepo,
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
from tiny import ERNIE, FAMILIES, HYBRID, ours, tokens
from transformers import AutoTokenizer, Trainer, TrainingArguments

from exaone_ernie.cli import main
from exaone_ernie.hub_upload import hub_errors
from exaone_ernie.hub_upload.build import build
from exaone_ernie.hub_upload.push import push

REPO = "alice/tiny"


def weights(files):
    return {name: content for name, content in files.items() if name.endswith(".safetensors")}


def test_a_stranger_can_use_what_was_pushed(hub, checkpoint, tmp_path, monkeypatch, capsys):
    sources = [make_source(checkpoint(name, shard_bytes=900_000), tmp_path / name) for name in FAMILIES]
    repos = [f"alice/EXAONE-{i}" for i in range(3)]
    for source, repo in zip(sources, repos):
        capsys.readouterr()
        assert main(["push", str(source), repo, "--public"]) == 0
    url, snippet = capsys.readouterr().out.split("\n", 1)
    assert url == f"{hub.url}/{repos[-1]}" and snippet.count(hub.repos[repos[-1]].refs["main"]) == 2
    monkeypatch.delenv("HF_TOKEN")
    script = f"{ROUND_TRIP}\nsys.stdout = sys.stderr\n{snippet}\nassert type(model).__name__.startswith('Flash')"
    assert_round_trips(run_bare(script, *repos, cwd=tmp_path).stdout, sources)


def test_one_private_commit_carries_what_build_writes_and_a_rerun_makes_none(hub, source, tmp_path):
    commit = push(source, REPO)
    repo, built = hub.repos[REPO], contents(build(source, tmp_path / "built"))
    assert repo.private and len(repo.commits) == 2  # the Hub makes the first
    assert {name for name in {*built, *repo.files} if built.get(name) != repo.files.get(name)} == {
        ".gitattributes",
        "README.md",
    }
    hub.log.clear()
    assert push(source, REPO) == push(tmp_path / "built", REPO) == push(REPO, REPO) == commit
    assert not hub.writes()


def test_a_trainer_checkpoint_goes_up_as_it_is(hub, source, tmp_path):
    arguments = TrainingArguments(tmp_path / "run", max_steps=1, use_cpu=True, report_to="none", disable_tqdm=True)
    rows = [{"input_ids": row, "labels": row} for row in tokens(2, 8).tolist()]
    model = ours(source, backend="torch")
    Trainer(model, arguments, train_dataset=rows, processing_class=make_tokenizer()).train()
    folder = tmp_path / "run/checkpoint-1"
    push(folder, REPO)
    left = contents(folder).keys() - hub.repos[REPO].files.keys()
    assert left == {"optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json", "training_args.bin"}
    assert torch.equal(ours(REPO).lm_head.weight, model.lm_head.weight)


def test_weights_of_a_hub_source_never_touch_the_disk(hub, source):
    hub.add("bob/base", source)
    commit = push("bob/base", REPO)
    assert weights(hub.repos[REPO].files) == weights(contents(source))
    assert ModelCard(hub.repos[REPO].files["README.md"].decode()).data.base_model == ["bob/base"]
    assert push("bob/base", REPO) == commit
    assert not hub.uploaded and not weights(dict.fromkeys(hub.downloaded))


@pytest.mark.parametrize("obstacle", ["copies", "has_xet_hashes", 403])
def test_weights_that_the_hub_will_not_copy_are_downloaded_and_uploaded(hub, source, obstacle):
    hub.add("bob/base", source)
    if obstacle == 403:
        hub.fail("duplicate", 403)
    else:
        setattr(hub, obstacle, False)
    push("bob/base", REPO)
    assert weights(hub.repos[REPO].files) == weights(contents(source)) and len(hub.repos[REPO].commits) == 2


def test_a_plain_repo_can_be_converted_in_place(hub, source):
    repo = hub.add(REPO, source)
    commit = push(REPO, REPO)
    assert repo.files["SOURCE_CARD.md"] == (source / "README.md").read_bytes() and not hub.uploaded
    assert push(REPO, REPO) == commit


def test_a_failed_upload_changes_nothing_and_the_rerun_sends_only_the_rest(hub, source, capsys):
    hub.fail("PUT", 400, skip=1, times=100)
    refusal(capsys, "push", source, REPO)
    assert list(hub.repos[REPO].files) == [".gitattributes"] and len(hub.uploaded) == 1
    hub.faults.clear()
    push(source, REPO)
    assert len(hub.uploaded) == len(weights(hub.repos[REPO].files)) > 1


def test_ctrl_c_before_the_commit_changes_nothing(hub, source, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(HfApi, "_duplicate_lfs_files", interrupt)  # the client's last step before it commits
        assert main(["push", str(source), REPO]) == 130
    assert list(hub.repos[REPO].files) == [".gitattributes"]
    sent = list(hub.uploaded)
    push(source, REPO)
    assert sent and hub.uploaded == sent


def test_other_weights_need_force_and_stale_files_go(hub, source, checkpoint, tmp_path, capsys):
    push(make_source(checkpoint(HYBRID), tmp_path / "exaone"), "alice/EXAONE-x")
    repo = hub.repos["alice/EXAONE-x"]
    repo.commit(repo.files | {"results.png": b"mine", "eval.py": b"mine", "added_tokens.json": b"{}"})
    hub.log.clear()
    assert "--force" in refusal(capsys, "push", source, "alice/EXAONE-x")
    assert not hub.writes()
    push(source, "alice/EXAONE-x", force=True)
    wanted = {".gitattributes", "results.png", "eval.py", *contents(build(source, tmp_path / "built"))}
    assert repo.files.keys() == wanted


def test_a_saved_model_replaces_the_weights_and_nothing_else(hub, source, checkpoint, tmp_path):
    (source / "NOTICE").write_text("A notice.")
    (source / "tokenization_own.py").write_text("Own = None\n")
    edit_json(source / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "tokenization_own.Own"]})
    push(source, REPO, base_model="bob/base")
    repo = hub.repos[REPO]
    repo.commit(repo.files | {"embeddings.safetensors": b"mine"})
    before = repo.files
    ours(checkpoint(ERNIE, seed=1), "auto").save_pretrained(tmp_path / "saved")
    (tmp_path / "saved/generation_config.json").unlink()
    push(tmp_path / "saved", REPO, force=True)
    changed = {name for name in {*before, *repo.files} if before.get(name) != repo.files.get(name)}
    assert {name for name in changed if not name.startswith("model")} == {"config.json"}
    assert repo.files["model.safetensors"] == (tmp_path / "saved/model.safetensors").read_bytes()


@pytest.mark.parametrize("is_embedded", [False, True])
def test_a_tokenizer_without_a_template_leaves_the_repos_template(hub, source, checkpoint, tmp_path, is_embedded):
    if is_embedded:
        (source / "chat_template.jinja").unlink()
        edit_json(source / "tokenizer_config.json", chat_template=TEMPLATE)
    push(source, REPO)
    later = make_source(checkpoint(ERNIE, shard_bytes=600_000), tmp_path / "later", template=None)
    commit = push(later, REPO)
    assert AutoTokenizer.from_pretrained(REPO, trust_remote_code=False).chat_template == TEMPLATE
    assert push(later, REPO) == commit
    edit_json(later / "tokenizer_config.json", chat_template="the new one")
    push(later, REPO)
    assert AutoTokenizer.from_pretrained(REPO, trust_remote_code=False).chat_template == "the new one"


def test_a_folder_named_like_the_repo_does_not_stand_in_for_it(hub, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(source, REPO)
    assert push(REPO, REPO) == push(REPO, REPO) == hub.repos[REPO].refs["main"]


@pytest.mark.parametrize("kind", [{"is_xet_v2": True}, {"object_ids": "sha256"}], ids=["xet", "sha256"])
def test_files_are_recognised_in_every_kind_of_repo(hub, source, checkpoint, capsys, kind):
    hub.repos[REPO] = MockRepo(**kind)
    hub.repos[REPO].commit({})
    assert push(source, REPO) == push(source, REPO) == push(REPO, REPO)
    assert len(hub.repos[REPO].commits) == 2 and not weights(dict.fromkeys(hub.downloaded))
    shutil.copytree(checkpoint(ERNIE, seed=1, shard_bytes=600_000), source, dirs_exist_ok=True)
    assert "different weights" in refusal(capsys, "push", source, REPO)


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_a_card_that_the_hub_refuses_creates_no_repo(hub, source, capsys, options):
    (source / "README.md").write_text("---\nlicense: Apache 2\n---\n")
    assert "license must be one of" in refusal(capsys, "push", source, REPO, *options)
    assert not hub.repos


def test_weights_of_the_same_name_and_size_are_told_apart(hub, source, checkpoint, capsys):
    push(source, REPO)
    shutil.copytree(checkpoint(ERNIE, seed=1, shard_bytes=600_000), source, dirs_exist_ok=True)
    assert "different weights" in refusal(capsys, "push", source, REPO)


def test_a_dry_run_lists_and_writes_nothing(hub, source, capsys):
    hub.add("bob/base", source)
    assert main(["push", "bob/base", REPO, "--dry-run"]) == 0
    listed = capsys.readouterr().out
    assert f"create  {REPO} (private)" in listed and "copy    model-00001" in listed and "upload  LICENSE" in listed
    assert not hub.writes()
    push(source, REPO)
    hub.repos[REPO].commit(hub.repos[REPO].files | {"added_tokens.json": b"{}"})
    push(source, REPO, dry_run=True)
    assert "delete  added_tokens.json" in capsys.readouterr().out and "added_tokens.json" in hub.repos[REPO].files


def test_a_pull_request_needs_no_write_access_and_leaves_main_alone(hub, source, capsys):
    repo = hub.add("bob/base", source)
    assert "no permission" in refusal(capsys, "push", source, "bob/base")
    commit = push(source, "bob/base", create_pr=True)
    assert repo.files == contents(source) and repo.refs["refs/pr/1"] == commit
    assert "exaone_ernie_model.py" in repo.commits[commit] and "/discussions/1" in capsys.readouterr().out


def test_a_pull_request_is_not_opened_twice(hub, source, capsys):
    hub.fail("/commit/", 504, after=True)
    assert "whether the pull request exists" in refusal(capsys, "push", source, REPO, "--create-pr")
    assert list(hub.repos[REPO].refs) == ["main", "refs/pr/1"]


def test_exaones_naming_rule_is_checked_before_anything_is_sent(hub, checkpoint, capsys):
    assert "alice/EXAONE-my-EXAONE" in refusal(capsys, "push", checkpoint(HYBRID), "alice/my-EXAONE")
    assert not hub.log


def test_a_missing_licence_or_tokenizer_is_pointed_out(hub, checkpoint, capsys):
    push(checkpoint(HYBRID), "alice/EXAONE-x", dry_run=True)
    warnings = capsys.readouterr().err
    assert "no LICENSE" in warnings and "no tokenizer" in warnings


@pytest.mark.parametrize(("token", "cause"), [("", "no Hub token"), ("hf_x", "rejected the token"), ("hf_bob", "403")])
def test_a_token_that_will_not_do(hub, source, monkeypatch, capsys, token, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    assert cause in refusal(capsys, "push", source, REPO)
    assert not hub.repos


def test_a_source_that_cannot_be_read(hub, source, capsys):
    hub.add("bob/gated", source, gated=True)
    hub.add("bob/base", source)
    assert "bob/gated is gated" in refusal(capsys, "push", "bob/gated", REPO)
    assert "bob/absent is neither a folder nor" in refusal(capsys, "push", "bob/absent", REPO)
    assert "no such revision" in refusal(capsys, "push", "bob/base", REPO, "--revision", "v9")
    assert not hub.writes()


def test_a_branch_that_moves_is_not_written_over(hub, source, capsys):
    hub.fail("/commit/", lambda: hub.repos[REPO].commit({"theirs.txt": b"new"}))
    assert "branch moved" in refusal(capsys, "push", source, REPO)
    assert hub.repos[REPO].files == {"theirs.txt": b"new"}


@pytest.mark.parametrize(
    ("request_", "status", "after"),
    [
        ("bob/base/tree", 429, False),
        ("GET /bob/base/resolve/.*safetensors$", 503, False),
        ("repos/create", 500, True),
        ("duplicate", 502, False),
        ("/commit/", 429, False),
        ("/commit/", 504, True),  # the commit lands, and its answer is lost
    ],
)
def test_a_passing_fault_is_retried_and_there_is_still_one_commit(hub, source, request_, status, after):
    hub.add("bob/base", source)
    hub.fail(request_, status, after=after)
    assert push("bob/base", REPO) == hub.repos[REPO].refs["main"]
    assert hub.faults[0]["skip"] < 0 and len(hub.repos[REPO].commits) == 2 and not hub.uploaded


@pytest.mark.parametrize("skip", [0, 1])  # our own question, and the client's when it commits
def test_a_gateways_error_page_is_retried(hub, source, skip):
    hub.fail("validate-yaml", 502, skip=skip)
    assert push(source, REPO) == hub.repos[REPO].refs["main"] and hub.faults[0]["skip"] < 0


@pytest.mark.parametrize(
    ("status", "cause"), [(429, "rate limit"), (503, "the Hub failed (503"), (None, "out of reach")]
)
def test_a_lasting_fault_is_named(hub, source, capsys, status, cause):
    if status:
        hub.fail("/commit/", status, times=100)
    else:
        hub.stop()
    assert cause in refusal(capsys, "push", source, REPO)


@pytest.mark.parametrize("headers", [{"Retry-After": 41}, {"RateLimit": '"api";r=0;t=40'}])
def test_the_hubs_own_pause_is_kept(hub, source, monkeypatch, headers):
    pauses = []
    monkeypatch.setattr(hub_errors, "time", type("Clock", (), {"sleep": pauses.append}))
    hub.limit_headers = headers
    hub.fail("/commit/", 429)
    push(source, REPO)
    assert pauses == [41]


def test_a_file_that_the_hub_drops_is_reported(hub, source, capsys):
    repo = hub.add(REPO, source)
    repo.commit(repo.files | {".gitignore": b"exaone_ernie_cache.py"})
    assert "lacks exaone_ernie_cache.py" in refusal(capsys, "push", source, REPO)
