"""Scans that are kept, each in a folder that is named for all that went into it."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import jinja2
import msgspec
import tokenizers

from gpuready.base.files import fingerprint, hash_file

_LONGEST_SCAN_SECONDS = 24 * 3600


def cached(parent: Path, depends_on: object, fill: Callable[[Path], None], most: int) -> Path:
    """A folder that `fill` has filled, now or earlier. Only the `most` last used are kept."""
    folder = parent / fingerprint(_code_version(), depends_on)
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=parent, prefix=".") as scratch:
            (made := Path(scratch, folder.name)).mkdir()
            fill(made)
            if not folder.exists():  # another process may have got there first
                made.rename(folder)
        for old in sorted(parent.glob("[!.]*"), key=os.path.getmtime)[:-most]:
            shutil.rmtree(old, ignore_errors=True)
        for scrap in parent.glob(".*"):  # of a scan that was killed
            with contextlib.suppress(OSError):
                if time.time() - scrap.stat().st_mtime > _LONGEST_SCAN_SECONDS:
                    shutil.rmtree(scrap)
    os.utime(folder)
    return folder


@cache
def _code_version() -> str:
    """Of all the code that turns a file into tokens."""
    package = Path(__file__).parent.parent
    sources = [f for part in ("data", "model", "trainers") for f in (package / part).rglob("*.py")]
    sources += [package / "base/textfile.py", package / "workers/token_store.py"]
    libraries = (tokenizers.__version__, jinja2.__version__, msgspec.__version__)
    return fingerprint([hash_file(source) for source in sorted(sources)], libraries)
