import subprocess
import sys

import pytest
from mock_hub import hub_fixture, refusal  # noqa: F401

from exaone_ernie.cli import main, make_parser

COMMANDS = next(action.choices for action in make_parser()._actions if action.choices)
HELP_FOR_ALL = """
import contextlib, sys
from exaone_ernie.cli import main

for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {"torch", "transformers", "huggingface_hub", "numpy"} & sys.modules.keys()
"""


def test_help_imports_nothing_slow():
    done = subprocess.run([sys.executable, "-c", HELP_FOR_ALL, *COMMANDS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage: exaone-ernie") == len(COMMANDS) == 9


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_has_help(command):
    assert all(action.help for action in COMMANDS[command]._actions)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required: COMMAND"),
        (["publish"], "invalid choice"),
        (["push", "source"], "required: REPO_ID"),
        (["verify", "model", "--new-tokens", "0"], "not a positive whole number"),
    ],
)
def test_a_wrong_command_line_gets_one_line(capsys, arguments, cause):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["build", "./absent", "out"], "./absent is not a folder"),
        (["build", ".", "out"], "has no config.json"),
        (["verify", "bob/absent"], "bob/absent is neither a folder nor"),
        (["push", ".", "tiny"], "owner/name"),
        (["push", ".", "alice/two words"], "alice/two words"),
    ],
)
def test_a_mistake_gets_one_line(hub, tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal(capsys, *arguments)


def test_debug_shows_the_error_itself(tmp_path):
    with pytest.raises(FileNotFoundError):
        main(["--debug", "build", str(tmp_path / "absent"), str(tmp_path / "out")])
