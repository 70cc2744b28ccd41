"""A job's news in OpenAI's shapes: whole, or as the chunks of a stream."""

import json
import time
import uuid
from itertools import accumulate, count

from transformers import PreTrainedTokenizerBase

from ..configuration.configuration_common import Json
from ..replies import CONTENT, TOOL_CALLS
from .choosing import Logprobs
from .jobs import Job, News


class Answers:
    """For text completions."""

    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, model: str, tokenizer: PreTrainedTokenizerBase) -> None:
        self.job, self.tokenizer, self.offset = job, tokenizer, 0
        self.head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self.call_numbers = count()

    def whole(self, all_news: list[News]) -> Json:
        pieces = [piece for news in all_news for piece in news.pieces]
        logprobs = [entry for news in all_news for entry in news.logprobs]
        choice = self._choice(News(pieces, logprobs, all_news[-1].finish_reason), is_whole=True)
        return self.head | {
            "object": self.whole_object,
            "choices": [choice],
            "usage": self._usage(),
        }

    def chunk(self, news: News) -> Json:
        return self.head | {"object": self.chunk_object, "choices": [self._choice(news, False)]}

    def usage_chunk(self) -> Json:
        return self.head | {"object": self.chunk_object, "choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        job = self.job
        return {
            "prompt_tokens": len(job.prompt),
            "completion_tokens": len(job.answer),
            "total_tokens": len(job.text),
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
        }

    def _choice(self, news: News, is_whole: bool) -> Json:
        wants_logprobs = self.job.choosing.request.alternatives is not None
        logprobs = self.logprobs(news.logprobs) if wants_logprobs else None
        return {"index": 0, "finish_reason": news.finish_reason, "logprobs": logprobs} | self.body(
            news, is_whole
        )

    def body(self, news: News, is_whole: bool) -> Json:
        return {"text": "".join(str(piece.value) for piece in news.pieces)}

    def logprobs(self, entries: list[Logprobs]) -> Json:
        tokens = [self.tokenizer.decode(entry.token) for entry in entries]
        *offsets, self.offset = accumulate(map(len, tokens), initial=self.offset)
        tops = [{self.tokenizer.decode(t): value for t, value in reversed(e.top)} for e in entries]
        own = [entry.own for entry in entries]
        return {
            "tokens": tokens,
            "token_logprobs": own,
            "top_logprobs": tops,
            "text_offset": offsets,
        }


class ChatAnswers(Answers):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    has_begun = False

    def body(self, news: News, is_whole: bool) -> Json:
        message: Json = {} if self.has_begun else {"role": "assistant"}
        self.has_begun = True
        for field, value in news.pieces:
            if isinstance(value, str):
                message[field] = message.get(field, "") + value
            else:
                message.setdefault(field, []).append(self._call(value["function"], is_whole))
        if not is_whole:
            return {"delta": message}
        return {"message": {CONTENT: None if TOOL_CALLS in message else ""} | message}

    def _call(self, function: Json, is_whole: bool) -> Json:
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        call = {"id": f"call_{uuid.uuid4().hex}", "type": "function"}
        place = {} if is_whole else {"index": next(self.call_numbers)}
        return call | place | {"function": {"name": function["name"], "arguments": arguments}}

    def logprobs(self, entries: list[Logprobs]) -> Json:
        def described(token: int, value: float) -> Json:
            text = self.tokenizer.decode(token)
            # A token that is part of a character has no text of its own to take the bytes from.
            data = None if "\ufffd" in text else list(text.encode())
            return {"token": text, "logprob": value, "bytes": data}

        return {
            "content": [
                described(e.token, e.own) | {"top_logprobs": [described(*top) for top in e.top]}
                for e in entries
            ]
        }
