"""A record as it comes from a file, and what can be wrong with one."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import msgspec

from gpuready.base.errors import UserError
from gpuready.findings import Place

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 64
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"
TOO_LARGE = f"a record is larger than {MAX_RECORD_CHARACTERS:,} characters"

Row = dict[str, Any]


class Record(NamedTuple):
    line: int  # where it begins; in Parquet, its row number
    value: Any
    error: str | None = None  # if it could not be read, and then `value` is its text


class BadRow(Exception):
    """One row is unusable. The others may be fine."""

    def __init__(self, reason: str, code: str = "data.bad-field", fix: str | None = None):
        super().__init__(reason)
        self.fix = fix
        self.reason = reason
        self.code = code


class BadFile(UserError):
    """Reading cannot go on from here."""

    def __init__(self, path: Path, line: int | None, reason: str, fix: str):
        super().__init__(f"{Place.of(path, line)}: {reason}", fix)
        self.line = line
        self.reason = reason


class UnknownColumns(BadFile):
    def __init__(self, path: Path, line: int, reason: str, fix: str, names: list[str]):
        super().__init__(path, line, reason, fix)
        self.names = names


def bounded_lines(path: Path, file: TextIO, fix: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise BadFile(path, number, TOO_LARGE, fix)
        yield line


# pandas writes NaN for an empty cell.
LENIENT_JSON = json.JSONDecoder(parse_constant=lambda _: None)


def parse_json(text: str) -> Any:
    """Raises ValueError, with a reason that is fit to show."""
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError:
        value = _parse_slowly(text)
    if text.count("[") + text.count("{") > MAX_NESTING and _depth(value) > MAX_NESTING:
        raise ValueError(TOO_DEEP)
    return value


def _parse_slowly(text: str) -> Any:
    try:
        value = LENIENT_JSON.decode(text)
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        ) from None
    except UnicodeEncodeError:
        raise ValueError("holds half of a surrogate pair, as when an emoji is cut in two") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    return value


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    return depth
