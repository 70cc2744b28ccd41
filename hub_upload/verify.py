"""Compares our models with stock transformers on the user's weights and hardware, one model in
memory at a time."""

import gc
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import torch
import transformers
from accelerate.utils import get_max_memory
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)

from ..configuration.configuration_common import Json
from ..configuration.version import __version__
from ..modeling.checkpoint.files import HubOptions
from ..modeling.checkpoint.memory import DTYPES, HEADROOM, available_memory
from ..modeling.hf.inputs import check_context
from .adapters import require_peft
from .companions import VOCABULARIES, as_json
from .families import causal_lm_class
from .hub_errors import retrying
from .renew import code_verdict
from .repo import Repo
from .source import Source
from .verify_experts import Follower, Ties, first_wrong_choice
from .verify_promise import equals_to_rounding, figures, first_difference, is_as_precise
from .verify_trace import Trace, trace

TEXT = (
    "The ferry left before dawn, and by noon the island had sunk below the horizon. "
    "Nobody on deck spoke of turning "
    "back. 배는 새벽이 오기 전에 떠났고, 정오가 되자 섬은 보이지 않았다. "
    "渡船在天亮前出发。到了中午已经看不见那座岛了。 "
    "It covers 18 nautical miles in an hour, so a crossing of "
    "135 miles takes 135 / 18 = 7.5 hours.\n"
    "def arrival(start, miles, knots):\n    return start + timedelta(hours=miles / knots)\n"
    "El faro se encendió cuando llegaron al puerto. The captain wrote the time in the log, "
    "and went ashore to eat. "
)
PROMPT_TOKENS = 128
KEPT = 256  # how many of a long prompt's last positions are compared


def verify(
    model: str | Path,
    dtype: str = "auto",
    device: str | None = None,
    prompt_tokens: int | None = None,
    new_tokens: int = 32,
    report_file: str | Path | None = None,
    code_only: bool = False,
    **hub: Unpack[HubOptions],
) -> int:
    """Prints the figures, and returns 1 if the promise is broken; or, with `code_only`, if the code
    differs."""
    is_release, verdict = retrying(lambda: code_verdict(Source(model, **hub)))
    print(verdict)
    if code_only:
        return int(not is_release)
    if report_file and not Path(report_file).parent.is_dir():
        raise FileNotFoundError(f"the folder of {report_file} does not exist")
    repo = retrying(lambda: Repo.of(model, **hub))
    if repo.adapter:
        require_peft(repo.source)
    architecture = (repo.settings.get("architectures") or ["ForCausalLM"])[0]
    if not architecture.endswith("ForCausalLM"):
        raise ValueError(f"verify compares language models, but {model} is a {architecture}")
    if dtype == "float32" and any(
        ".experts." in name and name.endswith("_packed") for name in repo.tensors
    ):
        raise ValueError(
            "stock unpacks quantised experts to 16 bits, so it is no reference for --dtype float32"
        )
    window = max(filter(None, repo.config.windows), default=0)
    prompt_tokens = prompt_tokens or max(PROMPT_TOKENS, window + PROMPT_TOKENS // 2)
    check_context(prompt_tokens + new_tokens, repo.config)

    report = Comparison(repo, dtype, device, prompt_tokens, new_tokens).report()
    print(table(report))
    if report_file:
        Path(report_file).write_text(
            as_json(report | {"sha256": repo.identity()}), encoding="utf-8"
        )
    if report["broken"]:
        print(
            f"exaone-ernie: error: the promise of exactness is broken {report['broken']}",
            file=sys.stderr,
        )
    return int(bool(report["broken"]))


def table(report: Json) -> str:
    lines = [
        "{dtype} on {device}, {prompt_tokens} prompt tokens and {new_tokens} decoded, "
        "against stock in float32".format_map(report),
        f"{'phase':9}{'model':7}{'backend':16}{'rms error':>10}"
        f"{'largest':>10}{'KL':>10}{'same token':>12}",
    ]
    row = (
        "{phase:9}{model:7}{backend:16}{rms_error:10.2e}"
        "{max_error:10.2e}{kl:10.2e}{agreement:12.1%}"
    )
    lines += map(row.format_map, report["rows"])
    if report["ties"]:
        lines.append(
            f"Ties between experts that stock was made to resolve as we did: {report['ties']}"
        )
    return "\n".join(lines + ([] if report["broken"] else ["The promise of exactness holds."]))


class Comparison:
    def __init__(
        self, repo: Repo, dtype: str, device: str | None, prompt_tokens: int, new_tokens: int
    ) -> None:
        self.repo, self.device, self.ties = repo, device, 0
        self.has_experts = hasattr(repo.config, "moe_k")
        self.hub = repo.source.pinned
        stored = next(
            tensor.dtype
            for name, tensor in repo.tensors.items()
            if name.endswith("layernorm.weight")
        )
        self.dtype = (
            (repo.config.dtype or DTYPES[stored]) if dtype == "auto" else getattr(torch, dtype)
        )
        self.pieces = list(
            self.tokens(prompt_tokens + new_tokens).split([prompt_tokens] + [1] * new_tokens)
        )
        seeks_ties = self.has_experts and self.dtype == torch.float32  # a tie can be anywhere
        self.kept = prompt_tokens if seeks_ties else min(prompt_tokens, KEPT)
        self.phases = {"prefill": slice(self.kept), "decode": slice(self.kept, None)}

    def tokens(self, count: int) -> Tensor:
        """Every model gets the same ones, so that an early difference cannot send them down
        different texts."""
        source = self.repo.source
        if VOCABULARIES.isdisjoint(source.file_names()):
            return torch.randint(
                self.repo.config.vocab_size, (count,), generator=torch.Generator().manual_seed(0)
            )
        tokenizer = AutoTokenizer.from_pretrained(
            source.source, config=self.stock_config(), trust_remote_code=False, **self.hub
        )
        ids = tokenizer(TEXT)["input_ids"]
        return torch.tensor(ids * (count // len(ids) + 1))[:count]

    def report(self) -> Json:
        ours = self.run("ours", self.dtype, self.trace_ours)
        traces, wrong_choice = {"ours": ours}, None
        if self.dtype == torch.float32:
            reference = self.run("stock", self.dtype, lambda model: self.trace_along(model, ours))
        else:
            narrow, wide = Follower(ours.router_logits), Follower(ours.router_logits)
            traces["stock"] = self.run(
                "stock", self.dtype, lambda model: trace(narrow.lead(model), self.pieces, self.kept)
            )
            # In one pass, because offloaded weights are read again for each.
            whole, kept = [torch.cat(self.pieces)], len(ours.logits)
            reference = self.run(
                "stock", torch.float32, lambda model: trace(wide.lead(model), whole, kept)
            )
            wrong_choice = first_wrong_choice(narrow, wide)
        rows = [
            {"phase": phase, "model": name, "backend": run.backends[i]}
            | figures(run.logits[positions], reference.logits[positions])
            for i, (phase, positions) in enumerate(self.phases.items())
            for name, run in traces.items()
        ]
        faults = [self.fault(phase, ours, traces.get("stock"), reference) for phase in self.phases]
        if wrong_choice:
            layer, position = wrong_choice
            phase = "prefill" if position < len(self.pieces[0]) else "decode"
            faults.append(f"in {phase}, first at the router of layer {layer}")
        return {
            "dtype": str(self.dtype).removeprefix("torch."),
            "device": self.hardware,
            "versions": {"exaone-ernie": __version__}
            | {package.__name__: package.__version__ for package in (torch, transformers)},
            "prompt_tokens": len(self.pieces[0]),
            "new_tokens": len(self.pieces) - 1,
            "rows": rows,
            "ties": self.ties,
            "broken": next(filter(None, faults), None),
        }

    def fault(self, phase: str, ours: Trace, stock: Trace | None, reference: Trace) -> str | None:
        """Where the promise breaks in this phase, if it does."""
        at = self.phases[phase]
        if stock is None:
            if equals_to_rounding(ours.logits[at], reference.logits[at]):
                return None
            index, _ = first_difference(ours.states[:, at], reference.states[:, at]) or (None, None)
        else:
            if is_as_precise(ours.logits[at], stock.logits[at], reference.logits[at]):
                return None
            layers = enumerate(
                zip(ours.states[:, at], stock.states[:, at], reference.states[:, at])
            )
            index = next((i for i, (a, b, c) in layers if not is_as_precise(a, b, c)), None)
        place = (
            "the output head"
            if index is None
            else f"layer {index - 1}"
            if index
            else "the embeddings"
        )
        # transformers returns that state normalised.
        is_last = index == self.repo.config.num_hidden_layers
        return f"in {phase}, first at {place}" + " or the final norm" * is_last

    def trace_ours(self, model: PreTrainedModel) -> Trace:
        """The logits come from the very path that users run, which need not be the one that records
        states."""
        place = model.device
        self.hardware = (
            torch.cuda.get_device_name(place)
            if place.type == "cuda"
            else place.type.replace("meta", "cpu")
        )
        states = trace(model, self.pieces, self.kept).states
        with_routers = self.has_experts and self.dtype != torch.float32
        run = trace(model, self.pieces, self.kept, with_states=False, with_routers=with_routers)
        return replace(run, states=states)

    def trace_along(self, model: PreTrainedModel, ours: Trace) -> Trace:
        """Stock in float32, run again for each tie between experts that rounding resolved the other
        way for us."""
        ties = Ties(model)
        while True:
            reference = trace(model, self.pieces, self.kept)
            if equals_to_rounding(ours.logits, reference.logits):
                break
            found = first_difference(ours.states, reference.states)
            if found is None or not ties.swap(found[0] - 1, found[1]):
                break
        self.ties = len(ties.swapped)
        return reference

    def stock_config(self) -> PreTrainedConfig:
        return AutoConfig.for_model(
            **{key: value for key, value in self.repo.settings.items() if key != "auto_map"}
        )

    def run(
        self, name: str, dtype: torch.dtype, measure: Callable[[PreTrainedModel], Trace]
    ) -> Trace:
        print(f"Running {name} in {str(dtype).removeprefix('torch.')}", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="exaone-ernie-offload-") as folder:
            options: Json = {"dtype": dtype, "offload_folder": folder, **self.hub}
            if name == "ours":
                loader, options["device_map"] = (
                    causal_lm_class(self.repo.settings),
                    self.device or "auto",
                )
            else:
                loader = AutoModelForCausalLM
                options |= {"config": self.stock_config(), "trust_remote_code": False}
                options |= {"device_map": "auto", "max_memory": self.budgets()}
            result = measure(loader.from_pretrained(self.repo.source.source, **options))
            gc.collect()  # a model holds reference cycles
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()
        return result

    def budgets(self) -> dict[int | str, int]:
        """What stock may fill on each device. The rest of it goes to disk."""
        free = get_max_memory()
        if self.device:
            place = torch.device(self.device)
            free = {
                key: size
                for key, size in free.items()
                if place.type != "cpu" and key in (place.index or 0, "mps")
            }
        if "mps" not in free:  # Apple's GPU and CPU share their memory
            free["cpu"] = available_memory()
        return {key: int((1 - HEADROOM) * size) for key, size in free.items()}
