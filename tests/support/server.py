import socket
import threading
import time
from contextlib import contextmanager

import openai
import uvicorn

from exaone_ernie.serving.app import make_app
from exaone_ernie.serving.worker import Worker

NAME = "test/model"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(model, tokenizer, api_key=None):
    """A client of a server on loopback, and that server's worker."""
    worker, listener = Worker(model, tokenizer), socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(make_app(worker, NAME, "127.0.0.1", api_key), log_level="error"))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        wait_until(lambda: server.started)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        http = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=url, api_key=api_key or "none", max_retries=0, http_client=http) as client:
            yield client, worker
    finally:
        server.should_exit = True
        thread.join()
