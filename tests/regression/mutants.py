"""Small mechanical changes to any file of the engine's source."""

import re
from typing import NamedTuple

from gpuready.engine.build import source_folder

SOURCES = source_folder() / "src"
FILES = sorted(file.relative_to(SOURCES).as_posix() for file in SOURCES.rglob("*.[ch]*"))

_VALUE = r"[\w.]+(?:->\w+)*"
_CHANGES = {
    "index": [(r"(?<=\w)\[([a-z][\w.]*)\]", r"[\1 + 1]"), (r"(?<=\w)\[[a-z][\w.]*\]", "[0]")],
    "bound": [(" < ", " <= "), (" >= ", " > "), (r" [+-] 1\b", "")],
    "sign": [(r" \+ ", " - "), (" - ", " + "), (r" \+= ", " -= ")],
    "factor": [(r" \* ", " / "), (" / ", " * "), (r"\bMIN\(", "MAX("), (r"\bMAX\(", "MIN(")],
    "test": [(" < ", " > "), (" == ", " != "), (" && ", " || "), (r"!(?=[a-z*])", "")],
    "swap": [(rf"(?<=[(, ])({_VALUE}), ({_VALUE})(?=[,)])", r"\2, \1")],
    "drop": [
        (r"(?m)(?<=[;{}]\n)( +)(?!return|break|case)[\w*.>\[\]-]+(?: \S?= |\()[^\n{}]*;", r"\1;")
    ],
}
# Comments, strings, and what the emulator never compiles.
_IDLE = re.compile(
    r'/\*.*?\*/|(?<!\')"(\\.|[^"\\\n])*"|'
    r"#if(def __CUDACC__| defined\(__CUDA_ARCH__).*?#e(lse|ndif)",
    re.DOTALL,
)


class Mutant(NamedTuple):
    file: str
    kind: str
    start: int
    end: int
    text: str

    def source(self):
        code = (SOURCES / self.file).read_text()
        return code[: self.start] + self.text + code[self.end :]

    def __str__(self):
        code = (SOURCES / self.file).read_text()
        line = code.count("\n", 0, self.start) + 1
        before = code[self.start : self.end].strip()
        return f"{self.file}:{line} {self.kind}: {before!r} to {self.text.strip()!r}"


def mutants():
    for file in FILES:
        code = (SOURCES / file).read_text()
        code = _IDLE.sub(lambda idle: re.sub(r"[^\n]", " ", idle[0]), code)
        code = re.sub(r"(?m)([;{}])( +)$", r"\2\1", code)  # so that a statement ends its line
        for kind, changes in _CHANGES.items():
            for pattern, replacement in changes:
                for match in re.finditer(pattern, code):
                    if (text := match.expand(replacement)) != match[0]:
                        yield Mutant(file, kind, *match.span(), text)
