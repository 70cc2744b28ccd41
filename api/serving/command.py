"""Loads the model and starts the server."""

import os

from ..loading import load_model, load_tokenizer
from ..modeling.checkpoint.files import Checkpoint

KEY_VARIABLE = "EXAONE_ERNIE_API_KEY"


def serve(
    model: str,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    revision: str | None = None,
    dtype: str = "auto",
    device: str | None = None,
) -> None:
    try:
        import uvicorn

        from .app import make_app
        from .worker import Worker
    except ModuleNotFoundError as error:
        raise ImportError(
            f'serving needs {error.name}. In a clone, run: pip install ".[serve]"'
        ) from None
    api_key = os.environ.get(KEY_VARIABLE) if api_key is None else api_key
    if api_key == "":  # as from a shell variable that was never set
        raise ValueError("the API key is empty; leave it out to serve without one")
    if not 0 <= port < 1 << 16:
        raise ValueError(f"{port} is not a port")
    checkpoint = Checkpoint(model, revision=revision)
    tokenizer = load_tokenizer(checkpoint)
    worker = Worker(load_model(checkpoint, dtype, device), tokenizer)
    uvicorn.run(make_app(worker, model, host, api_key), host=host, port=port)
