"""Writing files so that a crash loses nothing, and telling whether they have changed."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from gpuready.base.console import say
from gpuready.base.errors import UserError
from gpuready.base.system import flush_file, is_descriptor, uninterrupted

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Every JUnit file has the first, and each of our pages the second.
_REPORT_MARKS = (b"<testsuite", b"default-src 'none'")
_EVALUATION_MARK = b"<title>Evaluation: "
_STUB_BYTES = 16  # too few to hold a document
_MOST_LINKS = 40


@contextlib.contextmanager
def replacing_together(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield temporary paths that become `paths`, in that order, only if the block succeeds."""
    partials = [path.with_name(f".{path.name}.{os.getpid()}.partial") for path in paths]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partials
        for partial in partials:
            flush_file(partial)
        with uninterrupted():
            for partial, path in zip(partials, paths, strict=True):
                partial.replace(path)
    except OSError as error:  # name the file that the user asked for
        meant = dict(zip(map(str, partials), map(str, paths), strict=True))
        if error.errno is None and (cause := _why_unwritable(partials[0])):
            raise OSError(cause.errno, cause.strerror, str(paths[0])) from error
        if str(error.filename) in meant:
            error.filename = meant[str(error.filename)]
        elif error.filename is None and error.errno in _NO_ROOM:
            error.filename = str(paths[0])
        raise
    finally:
        for partial in partials:
            with contextlib.suppress(OSError):
                partial.unlink()


def partials_of(path: Path) -> list[Path]:
    """What `replacing_together` leaves of that file when its process is killed."""
    pattern = re.compile(rf"\.{re.escape(path.name)}\.\d+\.partial")
    return [found for found in path.parent.glob(".*.partial") if pattern.fullmatch(found.name)]


def _why_unwritable(path: Path) -> OSError | None:
    """NumPy reports a short write without its cause, so we ask the disk again."""
    try:
        with path.open("ab") as file:
            file.write(bytes(1 << 20))
    except OSError as error:
        return error
    return None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    with replacing_together([path]) as (partial,):
        yield partial


@contextlib.contextmanager
def atomic_open(path: Path) -> Iterator[BinaryIO]:
    """A link keeps pointing where it did, and a device or a pipe is written to, not replaced."""
    if not _is_stream(path):
        with replacing(_target(path)) as partial, partial.open("wb") as file:
            yield file
        return
    try:
        with path.open("ab") as stream:
            yield stream
    except OSError as error:
        if error.errno in _NO_ROOM:
            error.filename = str(path)
        raise


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def _is_stream(path: Path) -> bool:
    """/dev/stdout is one even where the shell has pointed it at a file."""
    if path.is_char_device() or path.is_fifo():
        return True
    for _ in range(_MOST_LINKS):
        if is_descriptor(path):
            return True
        if not path.is_symlink():
            return False
        path = path.parent / path.readlink()
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))


def atomic_write(path: Path, content: str | bytes) -> None:
    with atomic_open(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def discard_report(path: str | Path | None) -> None:
    """Before a run: if it ends in an error, an earlier "passed" must not stay on show.

    An evaluation passes nothing and took a GPU's time, so it stays until a new one is whole.
    """
    if not path or _is_stream(file := Path(path)) or not file.is_file():
        return
    with file.open("rb") as opened:
        head = opened.read(4096)
    is_stub = len(head) <= _STUB_BYTES and file.suffix in (".xml", ".html")
    if head and not is_stub and not any(mark in head for mark in _REPORT_MARKS):
        raise UserError(f"{path} exists and is not a report", "name another file, or remove it")
    if _EVALUATION_MARK not in head:
        _target(file).unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path, activity: str, *, wait: bool = True) -> Iterator[None]:
    """Take turns with other gpuready processes, saying so when that means waiting."""
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        if not wait:
            raise UserError(
                f"another gpuready is {activity}", "let it finish, or stop it"
            ) from None
        say(f"Waiting for another gpuready process to finish {activity}...")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def numbered_folder(stem: Path) -> Path:
    """A new folder: STEM-1, or the first such name that is free."""
    names = (stem.with_name(f"{stem.name}-{number}") for number in itertools.count(1))
    (folder := next(name for name in names if not os.path.lexists(name))).mkdir()
    return folder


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
