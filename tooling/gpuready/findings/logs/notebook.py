"""A notebook's stored outputs as a log, with one numbered line for each cell."""

from __future__ import annotations

import io
import re
from typing import BinaryIO

import msgspec

_START = re.compile(rb'\s*\{\s*"(?:cells|metadata|nbformat\w*)"\s*:')
_LARGEST = 64 << 20
# Trainer's table of losses, and the bar above it.
_ROW = re.compile(r"<tr>\s*<td>(\d+)</td>\s*<td>([\w.-]+)</td>")
_BAR = re.compile(r"\[ *\d+/\d+ \d*:[^\]]{0,80}\]")

_Text = str | list[str]


class _Data(msgspec.Struct, rename={"plain": "text/plain", "html": "text/html"}):
    plain: _Text = ""
    html: _Text = ""


class _Output(msgspec.Struct):
    text: _Text = ""
    traceback: list[str] = []
    ename: str = ""
    evalue: str = ""
    data: _Data = msgspec.field(default_factory=_Data)


class _Cell(msgspec.Struct):
    outputs: list[_Output] = []


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


def outputs_if_notebook(file: BinaryIO) -> BinaryIO:
    """Any other file is left as it was."""
    if not file.seekable():
        return file
    start = file.tell()
    data = file.read(100)
    try:
        if _START.match(data):
            cells = msgspec.json.decode(data + file.read(_LARGEST), type=_Notebook).cells
            texts = ("\r".join(map(_text, cell.outputs)).replace("\n", "\r") for cell in cells)
            return io.BytesIO("\n".join(texts).encode(errors="replace"))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass
    file.seek(start)
    return file


def _text(output: _Output) -> str:
    if output.ename or output.traceback:
        return "\n".join(output.traceback) or f"{output.ename}: {output.evalue}"
    html = "".join(output.data.html)
    if "<progress" in html:
        losses = (f"step {step}, loss: {loss}" for step, loss in _ROW.findall(html))
        return "\n".join([*losses, *_BAR.findall(html)[:1]])
    # A widget's text is its bar as it was first drawn, whatever became of it.
    plain = "".join(output.data.plain)
    return "".join(output.text) + ("" if "%|" in plain else plain)
