"""Messages for people. They go to stderr, so that stdout holds only a command's result."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
import textwrap
from typing import TYPE_CHECKING, NoReturn, TextIO

from gpuready.base.redaction import redact
from gpuready.base.system import shows_escapes

if TYPE_CHECKING:
    from tqdm import tqdm

WIDTH = 80
_STYLES = {"red": 31, "green": 32, "yellow": 33, "dim": 2, "bold": 1}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def say(message: str) -> None:
    print(printable(redact(message)), file=sys.stderr, flush=True)


def prepare_streams() -> None:
    """What goes to a closed stream is dropped, and what an encoding lacks is spelt out."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if (stream := getattr(sys, name)) is None:
            # This takes the free descriptor, which a file of ours would otherwise get.
            stream = open(os.devnull, mode, encoding="utf-8")  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)
        if mode == "w" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def drop_unwritable_output() -> None:
    """Python would try again as it exits, complain, and change the exit code to 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def printable(text: str) -> str:
    """Without real keys, and with control characters spelt out so that they steer no terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], redact(text, in_data=True))


def wrap(text: str, width: int, indent: str = "") -> list[str]:
    return [
        line
        for paragraph in printable(redact(text)).split("\n")
        for line in textwrap.wrap(
            paragraph, width, subsequent_indent=indent, break_on_hyphens=False
        )
    ]


def wants_colour(stream: TextIO) -> bool:
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return stream.isatty() and not is_plain and shows_escapes()


def paint(text: str, style: str) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m"


def progress(label: str, total: int | None = None, unit: str = "rows") -> tqdm[NoReturn]:
    """A bar that appears only on a terminal, and only once the work proves slow."""
    from tqdm import tqdm

    return tqdm(desc=label, total=total, unit=f" {unit}", delay=1, leave=False, disable=None)


def size(count: float) -> str:
    """A number of bytes, as people read it."""
    if count >= 2**30:
        return f"{count / 2**30:.1f} GiB"
    return f"{count / 2**20:.0f} MiB" if count >= 2**20 else f"{count / 2**10:.0f} KiB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
