"""Writes a self-contained remote-code repo into a new folder."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Unpack

from tqdm.auto import tqdm

from ..modeling.checkpoint.files import HubOptions
from ..modeling.hf.saving import write_files
from .hub_errors import retrying
from .repo import Repo
from .source import Source


@contextmanager
def new_folder(out: str | Path) -> Iterator[Path]:
    """A folder to fill, which appears as `out` only once it is complete."""
    out = Path(out).absolute()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} already exists and is not an empty folder")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as temporary:
        folder = Path(temporary, out.name)
        folder.mkdir()
        yield folder
        if out.exists():
            out.rmdir()
        folder.rename(out)


def copy_files(origins: dict[str, Source], folder: Path) -> None:
    """Copies, never links: a later save into the new folder must not reach the source."""
    for name, origin in origins.items():
        path = origin.path(name)
        size = path.stat().st_size
        (folder / name).parent.mkdir(exist_ok=True)
        with (
            path.open("rb") as source,
            (folder / name).open("wb") as target,
            tqdm.wrapattr(
                target,
                "write",
                size,
                desc=name,
                disable=size < 1 << 24 and "safetensors" not in name,
            ) as counted,
        ):
            shutil.copyfileobj(source, counted, 1 << 24)


def build(
    source: str | Path,
    out: str | Path,
    base_model: str | None = None,
    verification: str | Path | None = None,
    **hub: Unpack[HubOptions],
) -> Path:
    repo = retrying(lambda: Repo.of(source, **hub))
    repo.base_model, repo.verification = base_model, verification
    repo.warn_of_gaps()
    with new_folder(out) as folder:
        write_files(repo.written_files() | repo.index_file(), folder)
        copy_files(repo.copied_files(), folder)
    return Path(out)
