"""One error in a log."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from gpuready.findings.logs.lines import Line
from gpuready.findings.signatures import UNKNOWN, Signature
from gpuready.findings.signatures.frames import Frame
from gpuready.findings.signatures.host import LAUNCHER
from gpuready.findings.signatures.signature import ANYTHING

BOX = " │┃║"


@dataclass(eq=False)
class Event:
    """An exception, or another line that a signature knows or that looks like an error."""

    source: str
    line: Line
    position: int
    # `uncaught` ended its process. `raised` may have been printed by code that went on.
    kind: Literal["uncaught", "raised", "message", "advisory"]
    signature: Signature | None
    steps_before: int
    frames: tuple[Frame, ...] = ()
    more: list[str] = field(default_factory=list)  # the lines after it
    chain: list[Event] = field(default_factory=list)  # the exceptions that it led to

    @property
    def code(self) -> str:
        return self.signature.code if self.signature else UNKNOWN

    @property
    def role(self) -> str:
        return self.signature.role if self.signature else "error"

    @property
    def is_broad(self) -> bool:
        return bool(self.signature and self.signature.broad)

    @property
    def is_vague(self) -> bool:
        """Any other error, on any rank, would account for it."""
        return self.role == "symptom" or bool(self.signature and self.signature.unless == ANYTHING)

    @property
    def is_launchers(self) -> bool:
        """A launcher says that a process of its own has failed."""
        return self.signature is LAUNCHER or "(exitcode: " in self.line.text

    @property
    def is_exception(self) -> bool:
        return self.kind in ("uncaught", "raised")

    @property
    def entry(self) -> str | None:
        """The file in which the program began."""
        frames = (self.chain[-1] if self.chain else self).frames
        return next((f.file for f in frames if f.function in ("<module>", "")), None)

    @property
    def text(self) -> str:
        return " ".join(" ".join([self.line.text.strip(BOX), *self.more]).split())
