"""Importing this makes the checkout importable as `exaone_ernie`, with nothing installed, here and in subprocesses."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MARK = "EXAONE_ERNIE_CHECKOUT"

if os.environ.get(MARK) != str(ROOT):
    links = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, links)
    Path(links, "exaone_ernie").mkdir()
    for path in (*(ROOT / "api").iterdir(), *(ROOT / name for name in ("configuration", "hub_upload", "modeling"))):
        Path(links, "exaone_ernie", path.name).symlink_to(path)
    sys.path[1:1] = paths = [links, str(ROOT / "tests" / "support")]
    os.environ |= {MARK: str(ROOT), "PYTHONPATH": os.pathsep.join(filter(None, [*paths, os.getenv("PYTHONPATH")]))}
