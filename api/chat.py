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
    Cache,
    DynamicCache,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteria,
)

from .configuration.configuration_common import Json
from .hub_upload.companions import as_json
from .loading import load_model, load_tokenizer
from .modeling.checkpoint.files import Checkpoint
from .modeling.private import CACHE
from .replies import CONTENT, REASONING, Piece, Reply, end_tokens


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


class Answer:
    """A streamer. Reasoning goes to standard error, so that a pipe gets only the answer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, ends: list[int]) -> None:
        self.tokenizer, self.ends, self.field = tokenizer, ends, CONTENT
        self.reply = Reply(tokenizer, [])

    def put(self, value: Tensor) -> None:
        if value.ndim == 2:
            self.reply = Reply(self.tokenizer, value[0].tolist())
        elif value.item() not in self.ends:
            self.show(self.reply.feed(int(value)))

    def end(self) -> None:
        self.show(self.reply.finish())
        print(flush=True)

    def show(self, pieces: list[Piece]) -> None:
        for field, value in pieces:
            if self.field == REASONING != field:
                print("\n", file=sys.stderr, flush=True)
            text, self.field = value if isinstance(value, str) else as_json(value), field
            print(text, end="", file=sys.stderr if field == REASONING else sys.stdout, flush=True)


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
        self.messages: list[Json] = [{"role": "system", "content": system}] if system else []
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
        ends = end_tokens(defaults, self.tokenizer)
        options = self.generation | {
            "max_new_tokens": min(longest, limit - len(prompt)),
            "eos_token_id": ends or None,
        }
        answer, interrupt = Answer(self.tokenizer, ends), Interrupt()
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
        self.messages = [*messages, answer.reply.message]
        return answer.reply.message[CONTENT]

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
    if not tokenizer.chat_template:
        raise ValueError(f"{checkpoint.source} has no chat template")
    if thinking is not None and "enable_thinking" not in tokenizer.get_chat_template():
        raise ValueError(f"the chat template of {model} has no switch for thinking")
    loaded = load_model(checkpoint, dtype, device)
    options = {"do_sample": False} if greedy else {}
    conversation = Conversation(
        loaded, tokenizer, system, thinking, max_new_tokens=max_new_tokens, **options
    )
    if piped:
        conversation.ask(piped)
    else:
        converse(conversation)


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
