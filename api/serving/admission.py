"""Checks a request against the model, and makes a job of it."""

import threading
from copy import deepcopy
from functools import cached_property

from jinja2 import TemplateError
from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer

from ..replies import Reply, end_tokens
from .choosing import Choosing, grammar_for
from .jobs import Job
from .protocol import ChatRequest, Refusal, TextRequest
from .worker import Worker

# As in OpenAI's text completions.
TEXT_TOKENS = 16


class Admission:
    def __init__(self, worker: Worker) -> None:
        self.worker, self.size = worker, worker.model.model.vocabulary
        self.ends = end_tokens(worker.defaults, worker.tokenizer)
        # Encoding changes a tokenizer's settings, so it must not meet the worker's decoding.
        self.tokenizer, self.lock = deepcopy(worker.tokenizer), threading.Lock()
        self.longest_token = max(map(len, self.tokenizer.get_vocab()))

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        size = max(self.size, len(self.tokenizer))
        return from_tokenizer(self.tokenizer, size, self.ends[0] if self.ends else None)

    def job_for(self, request: ChatRequest | TextRequest) -> Job:
        worker, chat = self.worker, request if isinstance(request, ChatRequest) else None
        schema = request.answer_schema()
        with self.lock:
            prompt = (
                self._chat(request) if isinstance(request, ChatRequest) else self._text(request)
            )
            grammar = None if schema is None else grammar_for(schema, self.vocabulary)
        if not prompt:
            raise Refusal(400, "the prompt is empty", "prompt")
        for name, ids in {"prompt": prompt, "logit_bias": request.logit_bias or ()}.items():
            if not all(0 <= token < self.size for token in ids):
                raise Refusal(400, f"{name} has a token id outside 0 to {self.size - 1}", name)
        asked = (chat and chat.max_completion_tokens) or request.max_tokens
        if len(prompt) + (asked or 1) > worker.context:
            raise self._too_long(f"{len(prompt)} tokens, and {asked or 1} are wanted after it")
        room = worker.context - len(prompt)
        most = asked or min(room, (worker.defaults.max_new_tokens or room) if chat else TEXT_TOKENS)
        return Job(
            prompt,
            most,
            self.ends,
            Choosing(request, worker.defaults, grammar, self.ends, worker.device),
            Reply(
                worker.tokenizer,
                prompt,
                request.stop_strings,
                bool(chat),
                bool(chat and chat.offered),
            ),
            must_call=bool(chat and chat.must_call),
            calls_once=bool(chat and chat.parallel_tool_calls is False),
        )

    def _too_long(self, size: str) -> Refusal:
        message = f"the context holds {self.worker.context} tokens, but the prompt has {size}"
        return Refusal(400, message, code="context_length_exceeded")

    def _check_length(self, characters: int) -> None:
        """Before the work of encoding it."""
        if characters > self.longest_token * self.worker.context:
            raise self._too_long(f"{characters} characters")

    def _text(self, request: TextRequest) -> list[int]:
        if not isinstance(request.prompt, str):
            return request.prompt
        self._check_length(len(request.prompt))
        return self.tokenizer.encode(request.prompt)

    def _chat(self, request: ChatRequest) -> list[int]:
        if not self.tokenizer.chat_template:
            raise Refusal(400, "this model has no chat template; use /v1/completions")
        tools = [tool.model_dump(exclude_none=True) for tool in request.offered]
        template = self.tokenizer.get_chat_template(tools=tools or None)
        if tools and "tools" not in template and not request.must_call:
            raise Refusal(400, "this model's chat template takes no tools", "tools")
        options = {} if request.thinking is None else {"enable_thinking": request.thinking}
        if (
            options
            and "enable_thinking" not in template
            and request.thinking != ("<think>" in template)
        ):
            raise Refusal(400, "this model's chat template has no switch for thinking")
        messages = [message.for_template() for message in request.messages]
        self._check_length(sum(len(message["content"]) for message in messages))
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=True,
                return_dict=False,
                sanitize_control_tokens=True,  # so that text in a message cannot start a turn
                **options,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise Refusal(
                400, f"the chat template refused the messages: {error}", "messages"
            ) from None
