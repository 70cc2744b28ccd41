"""`exaone-ernie demo`: build a repo, load it as remote code, stream an answer, and time it beside
stock."""

import tempfile
from pathlib import Path

import torch
from huggingface_hub.errors import HfHubHTTPError
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from .hub_upload.build import build
from .hub_upload.hub_errors import one_line
from .hub_upload.stand_in import SOURCE, write_stand_in
from .measure import describe, time_generate

DEFAULT = "baidu/ERNIE-4.5-0.3B-PT"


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
                f"Using a stand-in: {SOURCE}, rewritten as an ERNIE 4.5 MoE. "
                "Its answers are not ERNIE's."
            )
            build(write_stand_in(Path(temporary, "stand-in")), repo)
        _compare(repo, prompt, max_new_tokens)


def _compare(repo: Path, prompt: str, new_tokens: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(repo, trust_remote_code=False)
    chat = [{"role": "user", "content": prompt}]
    text = (
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        if tokenizer.chat_template
        else prompt
    )
    ids = tokenizer(text, add_special_tokens=not tokenizer.chat_template, return_tensors="pt")[
        "input_ids"
    ]

    def speed(is_ours: bool) -> tuple[float, str]:
        """One model in memory at a time."""
        model = AutoModelForCausalLM.from_pretrained(
            repo, trust_remote_code=is_ours, device_map="auto"
        )
        if is_ours:
            print(
                f"Loaded {type(model).__name__} as remote code. Warming up; "
                "the first run compiles kernels."
            )
        inputs, end = ids.to(model.device), model.generation_config.eos_token_id
        time_generate(model, inputs, 3)
        print(f"\n> {prompt}" if is_ours else "\nTiming stock transformers on the same prompt.")
        streamer = (
            TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if is_ours else None
        )
        result = time_generate(model, inputs, new_tokens, streamer, eos_token_id=end)
        return result.decode, model.last_backend.kernels if is_ours else "torch"

    (ours, kernels), (stock, _) = speed(True), speed(False)
    device = torch.device(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    print(f"\nours   {ours:7.1f} tokens/s  ({kernels} kernels; {describe(device)})")
    print(f"stock  {stock:7.1f} tokens/s  (ours is {ours / stock:.1f} times as fast)")
