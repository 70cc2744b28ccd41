"""The `exaone-ernie` command. Each command imports what it needs only when it runs, so `--help` is instant."""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

SOURCE = "a Hub id or a folder"
DTYPES = ("auto", "bfloat16", "float16", "float32")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="exaone-ernie", description="EXAONE 4.0 and ERNIE 4.5 as remote code.")
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: str, summary: str) -> Callable[..., object]:
        """`function` is "module:name" in this package, and gets the options as keyword arguments."""
        sub = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        sub.set_defaults(function=function)
        return sub.add_argument

    add = command("build", "hub_upload.build:build", "write a self-contained remote-code repo into a new folder")
    add("source", metavar="SOURCE", help=SOURCE)
    add("out", metavar="OUT", help="the folder to create")
    add("--revision", help="the branch, tag or commit of a Hub source")

    add = command("quantize", "hub_upload.quantize:quantize", "write a smaller remote-code repo, with packed weights")
    add("source", metavar="SOURCE", help=SOURCE)
    add("out", metavar="OUT", help="the folder to create")
    add("--bits", type=int, choices=(4, 8), required=True, help="bits for each weight")
    add("--revision", help="the branch, tag or commit of a Hub source")

    add = command(
        "demo", "demo:demo", "build a repo, load it as remote code, and stream an answer beside stock's speed"
    )
    add("model", metavar="MODEL", nargs="?", help=f"{SOURCE} (default: baidu/ERNIE-4.5-0.3B-PT)")
    add("--stand-in", action="store_true", help="use SmolLM2-135M-Instruct rewritten as an ERNIE 4.5 MoE")
    add("--prompt", default="Why is the sky blue?", help="the question to answer")
    add("--max-new-tokens", type=positive, default=96, help="the longest answer (default: %(default)s)")

    add = command("bench", "bench:bench", "measure speed and memory beside stock and the hardware's limit")
    add("model", metavar="MODEL", help=f"{SOURCE}; or a published name such as ERNIE-4.5-0.3B-PT, for random weights")
    add("--layers", type=positive, help="keep only this many layers")
    add("--dtype", choices=DTYPES[1:], default="bfloat16", help="default: %(default)s")
    add("--device", help="default: the accelerator if there is one, else cpu")
    add("--batch", type=positive, default=1, help="rows at once (default: %(default)s)")
    add("--prompt-tokens", type=positive, default=256, help="default: %(default)s")
    add("--new-tokens", type=positive, default=32, help="default: %(default)s")
    add("--rounds", type=positive, default=5, help="interleaved repeats, of which the median counts (default: 5)")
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
        print("exaone-ernie: error:", " ".join(str(error).split()) or type(error).__name__, file=sys.stderr)
        return 1
    return result if isinstance(result, int) else 0
