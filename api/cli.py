"""The `exaone-ernie` command.

Each command imports what it needs only when it runs, so `--help` is instant.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NoReturn

from . import __version__

SOURCE = "a Hub id or a folder"
DTYPES = ("auto", "bfloat16", "float16", "float32")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def add_card_options(add: Callable[..., object]) -> None:
    add(
        "--base-model",
        metavar="ID",
        help="for the card: the Hub id of the model that this one comes from",
    )
    add(
        "--verification",
        metavar="FILE",
        help="for the card: figures that `verify --json` wrote for these weights",
    )


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="exaone-ernie", description="EXAONE 4.0 and ERNIE 4.5 as remote code.")
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    parser.add_argument("--version", action="version", version=f"exaone-ernie {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: str, summary: str) -> Callable[..., object]:
        """`function` is "module:name" in this package, and gets the options by keyword."""
        sub = commands.add_parser(
            name, help=summary, description=summary[0].upper() + summary[1:] + "."
        )
        sub.set_defaults(function=function)
        return sub.add_argument

    add = command(
        "build",
        "hub_upload.build:build",
        "write a self-contained remote-code repo into a new folder",
    )
    add("source", metavar="SOURCE", help=SOURCE)
    add("out", metavar="OUT", help="the folder to create")
    add("--revision", help="the branch, tag or commit of a Hub source")
    add_card_options(add)

    add = command(
        "push", "hub_upload.push:push", "publish a remote-code repo on the Hub, in one commit"
    )
    add("source", metavar="SOURCE", help=SOURCE)
    add("repo_id", metavar="REPO_ID", help="the repo to create or update, as owner/name")
    add("--revision", help="the branch, tag or commit of a Hub source")
    add("--public", action="store_true", help="make a new repo public (default: private)")
    add("--force", action="store_true", help="replace different weights in an existing repo")
    add("--dry-run", action="store_true", help="list what would happen, and change nothing")
    add(
        "--create-pr", action="store_true", help="open a pull request instead of committing to main"
    )
    add_card_options(add)

    add = command(
        "renew", "hub_upload.renew:renew", "replace a repo's code with this release's, in place"
    )
    add("model", metavar="MODEL", help=SOURCE)
    add("--revision", help="the branch of a Hub repo (default: main)")

    add = command(
        "verify",
        "hub_upload.verify:verify",
        "compare with stock transformers on your weights and hardware",
    )
    add("model", metavar="MODEL", help=SOURCE)
    add("--revision", help="the branch, tag or commit of a Hub model")
    add("--dtype", choices=DTYPES, default="auto", help="default: the checkpoint's own")
    add("--device", help="default: every accelerator, then cpu, then disk")
    add("--prompt-tokens", type=positive, help="default: 128, or enough to pass a sliding window")
    add(
        "--new-tokens",
        type=positive,
        default=32,
        help="steps of cached decode (default: %(default)s)",
    )
    add(
        "--code-only",
        action="store_true",
        help="only say whether its code is this release's, byte for byte",
    )
    add(
        "--json",
        dest="report_file",
        metavar="FILE",
        help="also write the figures and the weights' hashes here",
    )

    add = command("chat", "chat:chat", "chat in the terminal, or answer a prompt that is piped in")
    add("model", metavar="MODEL", help=SOURCE)
    add("--revision", help="the branch, tag or commit of a Hub model")
    add("--dtype", choices=DTYPES, default="auto", help="default: the checkpoint's own")
    add("--device", help="default: one GPU if the model fits it, else every accelerator, then cpu")
    add("--system", metavar="TEXT", help="a system message")
    add(
        "--thinking",
        action=argparse.BooleanOptionalAction,
        help="reason before answering (default: the template's)",
    )
    add(
        "--greedy",
        action="store_true",
        help="take the likeliest token (default: the model's own sampling)",
    )
    add(
        "--max-new-tokens",
        type=positive,
        help="the longest answer (default: the model's own, else the context limit)",
    )

    add = command("serve", "serving.command:serve", "serve OpenAI's chat and text completions")
    add("model", metavar="MODEL", help=SOURCE)
    add("--host", default="127.0.0.1", help="default: %(default)s, for this machine only")
    add("--port", type=int, default=8000, help="default: %(default)s")
    add("--api-key", help="what clients must send (default: $EXAONE_ERNIE_API_KEY, else nothing)")
    add("--revision", help="the branch, tag or commit of a Hub model")
    add("--dtype", choices=DTYPES, default="auto", help="default: the checkpoint's own")
    add("--device", help="default: one GPU if the model fits it, else every accelerator, then cpu")

    add = command(
        "quantize",
        "hub_upload.quantize:quantize",
        "write a smaller remote-code repo, with packed weights",
    )
    add("source", metavar="SOURCE", help=SOURCE)
    add("out", metavar="OUT", help="the folder to create")
    add("--bits", type=int, choices=(4, 8), required=True, help="bits for each weight")
    add(
        "--calibration",
        metavar="FILE",
        help="text like what the model will read (default: text that it writes itself)",
    )
    add("--fast", action="store_true", help="round without calibration: sooner, but less faithful")
    add("--revision", help="the branch, tag or commit of a Hub source")

    add = command(
        "demo",
        "demo:demo",
        "build a repo, load it as remote code, and stream an answer beside stock's speed",
    )
    add("model", metavar="MODEL", nargs="?", help=f"{SOURCE} (default: baidu/ERNIE-4.5-0.3B-PT)")
    add(
        "--stand-in",
        action="store_true",
        help="use SmolLM2-360M-Instruct rewritten as an ERNIE 4.5",
    )
    add("--prompt", default="Why is the sky blue?", help="the question to answer")
    add(
        "--max-new-tokens",
        type=positive,
        default=96,
        help="the longest answer (default: %(default)s)",
    )

    add = command(
        "bench", "bench:bench", "measure speed and memory beside stock and the hardware's limit"
    )
    add(
        "model",
        metavar="MODEL",
        help=f"{SOURCE}; or a published name such as ERNIE-4.5-0.3B-PT, for random weights",
    )
    add("--layers", type=positive, help="keep only this many layers")
    add("--dtype", choices=DTYPES[1:], default="bfloat16", help="default: %(default)s")
    add("--device", help="default: the accelerator if there is one, else cpu")
    add("--batch", type=positive, default=1, help="rows at once (default: %(default)s)")
    add("--prompt-tokens", type=positive, default=256, help="default: %(default)s")
    add("--new-tokens", type=positive, default=32, help="default: %(default)s")
    add(
        "--rounds",
        type=positive,
        default=5,
        help="interleaved repeats, of which the median counts (default: 5)",
    )
    add("--json", dest="as_json", action="store_true", help="print JSON instead of a table")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(make_parser().parse_args(arguments))
    debug, (module, name) = options.pop("debug"), options.pop("function").split(":")
    try:
        result = getattr(import_module(f"{__package__}.{module}"), name)(**options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if debug:
            raise
        from .hub_upload.hub_errors import one_line

        print("exaone-ernie: error:", one_line(error), file=sys.stderr)
        return 1
    return result if isinstance(result, int) else 0
