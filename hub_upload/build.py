"""Writes a self-contained remote-code repo into a new folder."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from .hub_errors import retrying
from .repo import Repo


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


def copy_files(repo: Repo, names: Iterable[str], folder: Path) -> None:
    """Copies, never links: a later save into the new folder must not reach the source."""
    for name in names:
        path = repo.path(name)
        size = path.stat().st_size
        (folder / name).parent.mkdir(exist_ok=True)
        with (
            path.open("rb") as source,
            (folder / name).open("wb") as target,
            tqdm.wrapattr(
                target, "write", size, desc=name, disable=size < 1 << 24 and "safetensors" not in name
            ) as counted,
        ):
            shutil.copyfileobj(source, counted, 1 << 24)


def write_files(files: dict[str, str], folder: Path) -> None:
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8", newline="\n")


def build(
    source: str | Path, out: str | Path, base_model: str | None = None, verification: str | None = None, **hub: Any
) -> Path:
    repo = retrying(lambda: Repo.of(source, **hub))
    repo.base_model, repo.verification = base_model, verification
    repo.warn_of_gaps()
    with new_folder(out) as folder:
        write_files(repo.written_files(), folder)
        copy_files(repo, [*repo.companion_files(), *repo.weight_files()], folder)
    return Path(out)
