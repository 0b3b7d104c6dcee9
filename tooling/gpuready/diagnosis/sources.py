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
from gpuready.findings.logs.course import shape_of
from gpuready.findings.logs.log import MOST_EARLIER, Log, read_log
from gpuready.findings.logs.notebook import outputs_if_notebook

_LOG_NAME = re.compile(
    r"\.(?:log|out|err)(?:\.\d+)?(?:\.gz)?$|^std(?:out|err)|(?:rank|log).*\.txt$"
)
# torchrun's --log-dir has a folder for each attempt, and in it one for each rank.
_RANK = re.compile(r"(?:rank[_.-]?|attempt_\d+/)(\d{1,5})\b[^/]*(?:/std\w+(?:\.log)?)?$")
_OF_ONE_RUN = re.compile(
    r"(?:rank|node|worker|gpu|proc|task|host)[\w.-]?\d{1,5}|(?:^|(?<=/))\d{1,3}(?=[./])"
    r"|(?:\.(?:log|txt|gz))+(?:\.\d+)?(?:\.gz)?$|(?<![a-z])(?:std)?(?:out(?:put)?|err(?:ors?)?)(?![a-z])"
)
_SAME_RUN_SECONDS = 3600
_ATTEMPT = re.compile(r"attempt_(\d+)")


def read_logs(names: Sequence[str]) -> list[Log]:
    if not names and sys.stdin.isatty():
        raise UserError("diagnose needs a log", "name its file or folder, or pipe it in")
    logs = []
    for name in dict.fromkeys(names or ["-"]):
        if name == "-":
            logs.append(read_log(sys.stdin.buffer, "stdin"))
        elif (path := Path(name).expanduser()).is_dir():
            logs += _last_run(_files(path), path)
        else:
            logs.append(_read(path))
    if not any(log.last for log in logs):
        raise UserError(
            f"{', '.join(log.source for log in logs[:3])} holds no text",
            "keep both of the run's streams: COMMAND 2>&1 | tee run.log",
        )
    return logs


def _last_run(files: Sequence[Path], top: Path) -> list[Log]:
    """A run's files differ only in their rank and stream. Those of the newest run count."""
    runs: dict[str, list[Path]] = {}
    for file in files:
        runs.setdefault(_OF_ONE_RUN.sub("", file.relative_to(top).as_posix()), []).append(file)
    # A copy has the time of its copying, and then the names' dates or job numbers decide.
    ended = {name: max(int(file.stat().st_mtime) for file in run) for name, run in runs.items()}
    padded = {name: re.sub(r"\d+", lambda number: number[0].zfill(20), name) for name in runs}
    *others, last = sorted(runs, key=lambda name: (ended[name], padded[name]))
    logs = [_read(file) for file in runs[last]]
    has_ended = any(log.course.reached_its_end for log in logs)
    # A scheduler's log or `dmesg` may lie beside it, under a name of another kind.
    kinds, earlier = {shape_of(last)}, []
    for name in reversed(others):
        is_recent = ended[last] - ended[name] <= (0 if has_ended else _SAME_RUN_SECONDS)
        if is_recent and shape_of(name) not in kinds:
            kinds.add(shape_of(name))
            logs += map(_read, runs[name])
        else:
            earlier.append(name)
    logs[0].earlier[:0] = [
        _read(file) for name in earlier[:MOST_EARLIER][::-1] for file in runs[name]
    ]
    return logs


def _files(path: Path) -> list[Path]:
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
            text = outputs_if_notebook(cast(BinaryIO, file))
            return read_log(text, short_path(path), int(rank[1]) if rank else None)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(
            f"{short_path(path)} is not a whole gzip file", "pipe in what `zcat` can read of it"
        ) from error
