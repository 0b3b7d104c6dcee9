"""Writing files so that a crash loses nothing, and telling whether they have changed."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from gpuready.base.console import say
from gpuready.base.system import uninterrupted


@contextlib.contextmanager
def replacing_together(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield temporary paths that become `paths`, in that order, only if the block succeeds."""
    partials = [path.with_name(f".{path.name}.{os.getpid()}.partial") for path in paths]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partials
        for partial in partials:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        with uninterrupted():
            for partial, path in zip(partials, paths, strict=True):
                partial.replace(path)
    except OSError as error:  # name the file that the user asked for
        meant = dict(zip(map(str, partials), map(str, paths), strict=True))
        error.filename = meant.get(str(error.filename), error.filename)
        raise
    finally:
        for partial in partials:
            with contextlib.suppress(OSError):
                partial.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    with replacing_together([path]) as (partial,):
        yield partial


@contextlib.contextmanager
def atomic_open(path: Path) -> Iterator[BinaryIO]:
    """A link keeps pointing where it did, and a device or a pipe is written to, not replaced."""
    with contextlib.ExitStack() as stack:
        if not (path.is_char_device() or path.is_fifo()):
            path = stack.enter_context(replacing(path.resolve() if path.is_symlink() else path))
        yield stack.enter_context(path.open("wb"))


def atomic_write(path: Path, content: str | bytes) -> None:
    with atomic_open(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def discard_report(path: str | Path | None) -> None:
    """Before a run: if it ends in an error, an earlier "passed" must not stay on show."""
    if path and Path(path).is_file() and not Path(path).is_symlink():
        Path(path).unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path, activity: str) -> Iterator[None]:
    """Take turns with other gpuready processes, saying so when that means waiting."""
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        say(f"Waiting for another gpuready process to finish {activity}...")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def fingerprint(*parts: object) -> str:
    """A short cache key for values that JSON can hold; anything else counts by its `str`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


def nearest_existing(path: Path) -> Path:
    """The path itself or its closest ancestor that exists, which tells what disk it will be on."""
    return next(place for place in (path, *path.absolute().parents) if place.exists())
