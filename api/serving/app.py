"""The HTTP routes, and what guards them."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import TypeVar

from fastapi import Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .admission import Admission
from .answers import Answers, ChatAnswers
from .jobs import Job, News
from .protocol import ChatRequest, Refusal, TextRequest
from .worker import Worker

MOST_BODY_BYTES = 4 << 20
LOOPBACK = ("127.0.0.1", "localhost", "::1")
Body = TypeVar("Body", ChatRequest, TextRequest)
Inbox = asyncio.Queue[News | Refusal]


def make_app(worker: Worker, name: str, host: str, api_key: str | None) -> FastAPI:
    admission = Admission(worker)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "exaone-ernie"}

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker.thread.start()
        yield
        worker.close()

    async def guard(request: Request) -> None:
        if api_key is not None:
            given = request.headers.get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, f"Bearer {api_key}".encode()):
                raise Refusal(401, "the API key is wrong or missing", code="invalid_api_key")
        elif host in LOOPBACK and request.url.hostname not in LOOPBACK:  # as from a web page
            raise Refusal(403, "without --api-key, the server answers only to the name localhost")

    def check_model(asked: str) -> None:
        if asked != name:
            raise Refusal(404, f"the only model here is {name!r}", "model", "model_not_found")

    async def complete(request: Request, kind: type[Body], shape: type[Answers]) -> Response:
        body = await _read(request, kind)
        check_model(body.model)
        job, inbox = await run_in_threadpool(admission.job_for, body), Inbox()
        loop = asyncio.get_running_loop()
        job.send = lambda news: loop.call_soon_threadsafe(inbox.put_nowait, news)
        worker.submit(job)
        watcher = asyncio.create_task(_end_with_client(request, job, inbox))
        answers, news = shape(job, name, worker.tokenizer), _news(inbox, watcher)
        if not body.stream:
            return _json(answers.whole([item async for item in news]))
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return StreamingResponse(_events(answers, news, with_usage), media_type="text/event-stream")

    app = FastAPI(lifespan=lifespan, dependencies=[Depends(guard)], openapi_url=None)

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> Response:
        check_model(asked)
        return _json(card)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await complete(request, ChatRequest, ChatAnswers)

    @app.post("/v1/completions")
    async def text(request: Request) -> Response:
        return await complete(request, TextRequest, Answers)

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return _json(refusal.body, refusal.status)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}"
        return await refuse(request, Refusal(error.status_code, message))

    return app


def _json(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


async def _read(request: Request, kind: type[Body]) -> Body:
    # A web page cannot send this type to another site without asking it first.
    if (
        request.headers.get("content-type", "").partition(";")[0].strip().lower()
        != "application/json"
    ):
        raise Refusal(415, "the Content-Type must be application/json")
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > MOST_BODY_BYTES:
                raise Refusal(413, f"the request is larger than {MOST_BODY_BYTES} bytes")
        return kind.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
    except ClientDisconnect:
        raise Refusal(400, "the request was cut off") from None
    except ValidationError as error:
        fault = max(error.errors(), key=lambda fault: len(fault["loc"]))  # the likeliest of a union
        place = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))
        raise Refusal(400, f"{place or 'the request'}: {fault['msg']}", place or None) from None


async def _end_with_client(request: Request, job: Job, inbox: Inbox) -> None:
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        inbox.put_nowait(Refusal(499, "the client has gone"))
    finally:
        job.is_done = True


async def _news(inbox: Inbox, watcher: asyncio.Task[None]) -> AsyncGenerator[News, None]:
    try:
        while True:
            if isinstance(news := await inbox.get(), Refusal):
                raise news
            yield news
            if news.finish_reason:
                return
    finally:
        watcher.cancel()


async def _events(
    answers: Answers, all_news: AsyncGenerator[News, None], with_usage: bool
) -> AsyncIterator[str]:
    def event(content: Mapping[str, object]) -> str:
        return f"data: {json.dumps(content)}\n\n"

    try:
        async with aclosing(all_news):
            async for news in all_news:
                yield event(answers.chunk(news))
        if with_usage:
            yield event(answers.usage_chunk())
    except Refusal as refusal:
        yield event(refusal.body)
    yield "data: [DONE]\n\n"
