"""`exaone-ernie demo`: build a repo, load it as remote code, stream an answer, and time it beside
stock."""

import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HfHubHTTPError
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TextStreamer,
)

from .hub_upload.build import build
from .hub_upload.hub_errors import one_line
from .hub_upload.stand_in import SOURCE, write_stand_in
from .loading import device_map_for
from .measure import describe, drafts_of, time_generate
from .modeling.checkpoint.files import Checkpoint

DEFAULT = "baidu/ERNIE-4.5-0.3B-PT"
STAND_IN_SIZE = "360M"


def demo(model: str | None, stand_in: bool, prompt: str, max_new_tokens: int) -> None:
    if model and stand_in:
        raise ValueError("give either MODEL or --stand-in")
    with tempfile.TemporaryDirectory(
        prefix="exaone-ernie-", ignore_cleanup_errors=True
    ) as temporary:
        repo = Path(temporary, "demo")
        if not stand_in:
            try:
                build(model or DEFAULT, repo)
            except (HfHubHTTPError, OSError) as error:
                if model:
                    raise
                print(f"The Hub did not provide {DEFAULT} ({one_line(error)})")
        if not repo.exists():
            print(
                f"Using a stand-in: {SOURCE.format(STAND_IN_SIZE)}, rewritten as an ERNIE 4.5. "
                "Its answers are not ERNIE's."
            )
            build(write_stand_in(Path(temporary, "stand-in"), STAND_IN_SIZE, is_dense=True), repo)
        _compare(repo, prompt, max_new_tokens)


def _compare(repo: Path, prompt: str, new_tokens: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(repo, trust_remote_code=False)
    chat = [{"role": "user", "content": prompt}]
    text = (
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        if tokenizer.chat_template
        else prompt
    )
    ids = tokenizer.encode(
        text, add_special_tokens=not tokenizer.chat_template, return_tensors="pt"
    )

    ours = _time_ours(repo, ids, new_tokens, prompt, tokenizer)
    print("\nTiming stock transformers on the same prompt.")
    model = _load(repo, is_ours=False)
    _decode_speed(model, ids, 3)
    stock = _decode_speed(model, ids, new_tokens)
    print(f"\nstock          {stock:7.1f} tokens/s  ({describe(model.device)})")
    for name, (speed, note) in ours.items():
        print(f"{name:15}{speed:7.1f} tokens/s  ({speed / stock:.1f} times as fast; {note})")


def _load(repo: Path, is_ours: bool) -> PreTrainedModel:
    device_map = device_map_for(Checkpoint(repo))
    return AutoModelForCausalLM.from_pretrained(
        repo, trust_remote_code=is_ours, device_map=device_map
    )


def _time_ours(
    repo: Path, ids: Tensor, new_tokens: int, prompt: str, tokenizer: PreTrainedTokenizerBase
) -> dict[str, tuple[float, str]]:
    model = _load(repo, is_ours=True)
    print(f"Loaded {type(model).__name__} as remote code.")
    print("Warming up: the first answers compile kernels, and make the copy that drafts.")
    for _ in range(3):
        _decode_speed(model, ids, new_tokens, drafts=True, max_time=10.0)
    print(f"\n> {prompt}")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    speed = _decode_speed(model, ids, new_tokens, streamer=streamer, drafts=True)
    drafted = speed, drafts_of(model)
    plain = _decode_speed(model, ids, new_tokens), f"{model.last_backend.kernels} kernels"
    return {"ours, no drafts": plain, "ours": drafted}


def _decode_speed(model: PreTrainedModel, ids: Tensor, new_tokens: int, **options: Any) -> float:
    end = model.generation_config.eos_token_id
    return time_generate(
        model, ids.to(model.device), new_tokens, eos_token_id=end, **options
    ).decode
