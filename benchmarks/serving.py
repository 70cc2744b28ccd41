"""Our server beside `generate()`, `transformers serve` and llama.cpp's server, on the trained 360M in bfloat16.

The servers listen on loopback, and take turns. Needs the `test` and `peers` extras, and `--llama-server` for that peer.
"""

import json
import os
import random
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from pydoc_data.topics import topics
from statistics import harmonic_mean, median
from typing import Any, NamedTuple

import psutil
import torch
from transformers import AutoTokenizer

import exaone_ernie
from common import Results, parser
from drafts import PROMPTS, WARM_UP, chat, generate_until_the_copy_drafts, trained
from exaone_ernie.measure import time_generate
from llama_peer import gguf_for

NEW_TOKENS, CLIENTS, PREFIX_TOKENS = 64, 8, 2000
QUESTIONS = [prompt for kind in ("chat", "code", "stories") for prompt in PROMPTS[kind]]


class Timing(NamedTuple):
    first: float
    last: float
    tokens: int


class Server(NamedTuple):
    port: int
    model: str
    process: subprocess.Popen[bytes]

    def post(self, prompt: str, **options: Any) -> tuple[HTTPConnection, HTTPResponse]:
        body = {"model": self.model, "messages": [{"role": "user", "content": prompt}], "temperature": 0} | options
        connection = HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        return connection, connection.getresponse()

    def ask(self, prompt: str, max_tokens: int = NEW_TOKENS) -> Timing:
        start, times, tokens = time.perf_counter(), [], 0
        for line in self.post(prompt, max_tokens=max_tokens, stream=True, stream_options={"include_usage": True})[1]:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[5:])
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                if any(choice["delta"].get("content") for choice in chunk["choices"]):
                    times.append(time.perf_counter() - start)
        return Timing(times[0], times[-1], tokens)


@contextmanager
def started(command: list[Any], model: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": os.environ | {"HF_HUB_OFFLINE": "1"}}
    with subprocess.Popen(arguments, **quiet) as process:
        try:
            server, is_up = Server(port, str(model), process), False
            while not is_up:
                if process.poll() is not None:
                    raise RuntimeError(f"{arguments} ended")
                time.sleep(0.5)
                with suppress(ConnectionError, IndexError):
                    is_up = bool(server.ask(WARM_UP, 8))
            yield server
        finally:
            process.terminate()


def one_client(servers: dict[str, Server], model: Any, tokenizer: Any) -> dict[str, float]:
    """Tokens a second after the first."""
    speeds, end = defaultdict(list), tokenizer.eos_token_id
    for question in QUESTIONS[:CLIENTS]:
        ids = chat(tokenizer, question)
        speeds["generate()"].append(time_generate(model, ids, NEW_TOKENS, drafts=True, eos_token_id=end).decode)
        for name, server in servers.items():
            first, last, tokens = server.ask(question, NEW_TOKENS if name == "ours" else 16)
            speeds[name].append((tokens - 1) / (last - first))
        speeds["generate(), no drafts"].append(time_generate(model, ids, 16).decode)
    return {name: harmonic_mean(values) for name, values in speeds.items()}


def many_clients(server: Server) -> float:
    """Tokens a second in all, prompts' time included. Each client asks twice, for answers of different lengths."""
    start = time.perf_counter()
    requests = [(f"{i}. {QUESTIONS[i % len(QUESTIONS)]}", NEW_TOKENS + 4 * (i % 5)) for i in range(2 * CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        tokens = sum(timing.tokens for timing in pool.map(lambda request: server.ask(*request), requests))
    return tokens / (time.perf_counter() - start)


def prefix(server: Server, tokenizer: Any) -> dict[str, float]:
    """Seconds to the first token."""
    text = tokenizer.decode(tokenizer.encode(topics["specialnames"][:20000])[:PREFIX_TOKENS])
    firsts = [server.ask(f"{text}\n\n{question}", 2).first for question in QUESTIONS[:3]]
    return {"new": firsts[0], "cached": median(firsts[1:])}


def soak(server: Server, count: int) -> dict[str, list[int]]:
    """Megabytes that the system cannot reclaim, after each tenth of the requests.

    The first half fills the prefixes' budget.
    """
    schema = {"type": "json_schema", "json_schema": {"name": "flag", "schema": {"type": "boolean"}}}
    kinds = [{}, {"temperature": 0.8}, {"logprobs": True}, {"response_format": schema}, {"n": 5}, {"max_tokens": 99999}]
    draw, sizes = random.Random(0), []

    def send(prompt: str, options: dict[str, Any], is_abandoned: bool) -> None:
        lengths = {"max_tokens": 500 if is_abandoned else 3, "stream": is_abandoned}
        connection, response = server.post(prompt, **lengths | options)
        response.readline()
        response.close(), connection.close()

    with ThreadPoolExecutor(CLIENTS) as pool:
        for _ in range(10):
            requests = [(f"Say {draw.random()}", draw.choice(kinds), draw.random() < 0.15) for _ in range(count // 10)]
            list(pool.map(lambda request: send(*request), requests))
            memory = psutil.Process(server.process.pid).memory_info()
            sizes.append((memory.rss - memory.shared) // 10**6)
    return {"MB": sizes}


@torch.no_grad()
def main() -> None:
    options = parser(__doc__, "serving")
    options.add_argument("--llama-server", type=Path, help="the program, built for this processor")
    options.add_argument("--parts", nargs="+", default=["one", "many", "prefix", "soak"])
    arguments = options.parse_args()
    results, folder = Results(arguments.out), trained(arguments.work, "360M")
    model, tokenizer = exaone_ernie.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    commands = {"ours": [sys.executable, "-m", "exaone_ernie", "serve", folder]}
    if arguments.parts != ["soak"]:
        commands["transformers serve"] = [Path(sys.executable).with_name("transformers"), "serve", folder]
    if arguments.llama_server:
        slots = ["--parallel", CLIENTS, "--ctx-size", CLIENTS * 2560, "--threads", torch.get_num_threads()]
        commands["llama.cpp"] = [arguments.llama_server, "--model", gguf_for(folder), *slots]
    with ExitStack() as stack:
        servers = {name: stack.enter_context(started(command, folder)) for name, command in commands.items()}
        generate_until_the_copy_drafts(model, tokenizer)
        for _ in range(6):  # so that the server has its copy too
            servers["ours"].ask(WARM_UP, 120)
        parts = {
            "one": ("one client, tokens a second", lambda: one_client(servers, model, tokenizer)),
            "many": ("eight clients, tokens a second", lambda: {n: many_clients(s) for n, s in servers.items()}),
            "prefix": ("first token, seconds", lambda: {n: prefix(s, tokenizer) for n, s in servers.items()}),
            "soak": ("2,000 mixed requests", lambda: soak(servers["ours"], 2000)),
        }
        for title, measure in map(parts.get, arguments.parts):
            results.add(title, measure())


if __name__ == "__main__":
    main()
