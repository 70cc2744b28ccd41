"""Streaming chat in the terminal."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import TextIOWrapper
from pathlib import Path

import torch
from torch import Tensor
from transformers import (
    AutoTokenizer,
    Cache,
    DynamicCache,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteria,
    TextStreamer,
)

from . import from_pretrained
from .configuration.configuration_common import Json
from .hub_upload.adapters import base_of
from .hub_upload.companions import VOCABULARIES
from .hub_upload.families import parse_config
from .modeling.checkpoint.files import Checkpoint
from .modeling.private import CACHE
from .placement import device_map_for


class Interrupt(StoppingCriteria):
    """Turns Ctrl-C into a stop between two tokens, which leaves the cache whole.

    A second Ctrl-C does not wait.
    """

    pressed = False

    def __call__(self, input_ids: Tensor, scores: Tensor | None, **kwargs: object) -> Tensor:
        return torch.full((len(input_ids),), self.pressed, device=input_ids.device)

    def press(self, *_: object) -> None:
        if self.pressed:
            raise KeyboardInterrupt
        self.pressed = True

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # only that one gets signals
            yield
            return
        previous = signal.signal(signal.SIGINT, self.press)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)


class Answer(TextStreamer):
    """Prints whole characters as they come.

    Only the end marks are dropped: a template may look for `</think>`.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, ends: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self.ends, self.text = ends, ""

    def put(self, value: Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self.ends:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        # An answer can be cut in the middle of a character.
        text = text.rstrip("\ufffd") if stream_end else text
        self.text += text
        super().on_finalized_text(text, stream_end)


class Conversation:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None = None,
        thinking: bool | None = None,
        **generation: object,
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.generation: Json = generation
        self.template_options = {} if thinking is None else {"enable_thinking": thinking}
        self.messages = [{"role": "system", "content": system}] if system else []
        self.cache: Cache = DynamicCache(config=model.config)
        self.cached: list[int] = []

    def ask(self, text: str) -> str:
        """Streams the answer to standard output, and returns it."""
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **self.template_options
        )
        defaults, limit = self.model.generation_config, self.model.config.context_limit
        if len(prompt) >= limit:
            raise ValueError(
                f"a conversation of {len(prompt)} tokens leaves no "
                f"room in the context limit of {limit}"
            )
        longest = self.generation.get("max_new_tokens") or defaults.max_new_tokens or limit
        ends = (
            self.tokenizer.eos_token_id if defaults.eos_token_id is None else defaults.eos_token_id
        )
        options = self.generation | {
            "max_new_tokens": min(longest, limit - len(prompt)),
            "eos_token_id": ends,
        }
        answer, interrupt = (
            Answer(self.tokenizer, ends if isinstance(ends, list) else [ends]),
            Interrupt(),
        )
        ids = torch.tensor(
            [prompt], device="cpu" if self.model.device.type == "meta" else self.model.device
        )
        self.rewind_to(prompt)
        try:
            with interrupt.listening():
                output = self.model.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    streamer=answer,
                    stopping_criteria=[interrupt],
                    use_cache=True,
                    # A checkpoint's own choice cannot be combined with a given cache.
                    cache_implementation=None,
                    return_dict_in_generate=False,
                    **{CACHE: self.cache},
                    **options,
                )
            self.cached = output[0, : self.cache.get_seq_length()].tolist()
        except KeyboardInterrupt:
            answer.end()
        self.messages = [*messages, {"role": "assistant", "content": answer.text}]
        return answer.text

    def rewind_to(self, prompt: list[int]) -> None:
        """Keep the part of the cache that `prompt` starts with.

        Templates rewrite past turns, dropping thoughts.
        """
        cached, self.cached = self.cached, []  # unknown until this turn has ended well
        pairs = list(zip(cached, prompt[:-1]))
        shared = next((i for i, (old, new) in enumerate(pairs) if old != new), len(pairs))
        if shared:
            # Sliding layers may have let go of the keys before that point.
            with suppress(ValueError, RuntimeError):
                if shared < len(cached):
                    self.cache.crop(shared - len(cached))
                return
        self.cache = DynamicCache(config=self.model.config)


def chat(
    model: str | Path,
    revision: str | None = None,
    dtype: str = "auto",
    device: str | None = None,
    system: str | None = None,
    thinking: bool | None = None,
    greedy: bool = False,
    max_new_tokens: int | None = None,
) -> None:
    # Pipes otherwise take the locale's encoding, which on Windows holds neither Korean nor Chinese.
    for stream, encoding in ((sys.stdin, "utf-8-sig"), (sys.stdout, "utf-8")):
        if isinstance(stream, TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding=encoding)
    piped = None if sys.stdin.isatty() else sys.stdin.read().strip()
    if piped == "":
        raise ValueError("the prompt on standard input is empty")

    checkpoint = Checkpoint(model, revision=revision)
    tokenizer = load_tokenizer(checkpoint)
    if thinking is not None and "enable_thinking" not in tokenizer.get_chat_template():
        raise ValueError(f"the chat template of {model} has no switch for thinking")
    if base_of(checkpoint) is checkpoint:
        revision = checkpoint.revision  # the commit that the tokenizer came from
    device_map = device or device_map_for(checkpoint, dtype)
    loaded = from_pretrained(model, revision=revision, dtype=dtype, device_map=device_map)
    options = {"do_sample": False} if greedy else {}
    conversation = Conversation(
        loaded, tokenizer, system, thinking, max_new_tokens=max_new_tokens, **options
    )
    if piped:
        conversation.ask(piped)
    else:
        converse(conversation)


def load_tokenizer(checkpoint: Checkpoint) -> PreTrainedTokenizerBase:
    """Before the weights, so that a model that cannot chat is refused at once."""
    base = base_of(checkpoint)
    config = parse_config(base.config())
    owner = next(filter(has_tokenizer, (checkpoint, base)), None)  # an adapter may use its base's
    if owner is None:
        raise ValueError(f"{checkpoint.source} has no tokenizer")
    tokenizer = AutoTokenizer.from_pretrained(
        owner.source, config=config, trust_remote_code=False, **owner.pinned
    )
    if not tokenizer.chat_template:
        raise ValueError(f"{checkpoint.source} has no chat template")
    return tokenizer


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(map(checkpoint.at_hand, VOCABULARIES)) or any(
        map(checkpoint.fetch, sorted(VOCABULARIES))
    )


def converse(conversation: Conversation) -> None:
    with suppress(ImportError):  # Windows edits lines without it
        import readline  # noqa: F401
    print("Ctrl-C stops an answer. Ctrl-D or /exit leaves.", file=sys.stderr)
    while True:
        try:
            if (text := input("> ").strip()) == "/exit":
                return
            if text:
                conversation.ask(text)
        except KeyboardInterrupt:
            print()
        except EOFError:
            return print()
        except ValueError as error:
            print(f"exaone-ernie: error: {error}", file=sys.stderr)
