"""The logs that `diagnose` is pointed at: files, folders of them, or standard input."""

from __future__ import annotations

import gzip
import re
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, cast

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.findings.logs.log import Log, read_log

_LOG_NAME = re.compile(
    r"\.(?:log|out|err)(?:\.\d+)?(?:\.gz)?$|^std(?:out|err)|(?:rank|log).*\.txt$"
)
# torchrun's --log-dir has a folder for each attempt, and in it one for each rank.
_RANK = re.compile(r"(?:rank[_.-]?|attempt_\d+/)(\d{1,5})\b[^/]*(?:/std\w+(?:\.log)?)?$")
_ATTEMPT = re.compile(r"attempt_(\d+)")


def read_logs(names: Sequence[str]) -> list[Log]:
    if not names and sys.stdin.isatty():
        raise UserError("diagnose needs a log", "name its file or folder, or pipe it in")
    logs = []
    for name in dict.fromkeys(names or ["-"]):
        if name == "-":
            logs.append(read_log(sys.stdin.buffer, "stdin"))
        else:
            logs += map(_read, _files(Path(name).expanduser()))
    if not any(log.last for log in logs):
        raise UserError(
            f"{', '.join(log.source for log in logs[:3])} holds no text",
            "keep both of the run's streams: COMMAND 2>&1 | tee run.log",
        )
    return logs


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if _LOG_NAME.search(file.name) and file.is_file() and _is_of_this_run(file, path)
    ]
    if not (files := files or sorted(filter(Path.is_file, path.glob("*.txt")))):
        raise UserError(
            f"{short_path(path)} holds no .log, .out or .err file", "name the log itself"
        )
    return files


def _is_of_this_run(file: Path, top: Path) -> bool:
    """Not of an attempt that torchrun started again, an earlier run, or a tool's own folder."""
    for folder in file.relative_to(top).parents:
        if folder.name.startswith((".", "previous-")) or folder.name == "wandb":
            return False
        attempt = _ATTEMPT.fullmatch(folder.name)
        if attempt and (top / folder).with_name(f"attempt_{int(attempt[1]) + 1}").exists():
            return False
    return True


def _read(path: Path) -> Log:
    rank = _RANK.search(path.as_posix())
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            return read_log(cast(BinaryIO, file), short_path(path), int(rank[1]) if rank else None)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(
            f"{short_path(path)} is not a whole gzip file", "pipe in what `zcat` can read of it"
        ) from error
