"""How each program is told to go on from a checkpoint, with no change to the user's files."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from gpuready.base.commands import short_path
from gpuready.observe.command import scripts_in

_KEY = "resume_from_checkpoint"
_DECLARED = re.compile(r"""["'](--resume[_-]from[_-]checkpoint)["']([^)]*store_true)?""")
_PARSES_ARGUMENTS = re.compile(r"\b(?:HfArgumentParser|TrlParser)\(")
ADD_THE_FLAG = f"give it a --{_KEY} flag, and pass that to trainer.train({_KEY}=...)"


def with_checkpoint(words: Sequence[str], checkpoint: Path) -> list[str] | None:
    """None if the command takes none. A later flag outranks an earlier one, and the config."""
    path, names = short_path(checkpoint), [os.path.basename(word) for word in words]
    if scripts_in(words):
        source = _source(words) if scripts_in(words)[0].suffix == ".py" else ""
        if declared := _DECLARED.search(source):
            return [*words, declared[1], *([] if declared[2] else [path])]
        is_passed_on = _PARSES_ARGUMENTS.search(source) and f".{_KEY}" in source
        return [*words, f"--{_KEY}", path] if is_passed_on else None
    if {"axolotl", "axolotl.cli.train"} & {*names}:
        end = words.index("--") if "--" in words else len(words)  # the rest is its launcher's
        return [*words[:end], f"--{_KEY.replace('_', '-')}={path}", *words[end:]]
    if {"llamafactory-cli", "lmf", "llamafactory.cli"} & {*names}:
        if any(word.endswith((".yaml", ".yml")) for word in words):
            # It reads the value as YAML, and splits its arguments at spaces for torchrun.
            value = json.dumps(path, ensure_ascii=False).replace(" ", r"\x20")
            return [*words, f"{_KEY}={value}"]
        return [*words, f"--{_KEY}", path]
    is_trl = "trl" in names or any(name.startswith("trl.scripts.") for name in names)
    return [*words, f"--{_KEY}", path] if is_trl else None


def takes_checkpoint(words: Sequence[str]) -> bool:
    return with_checkpoint(words, Path()) is not None


def can_resume(words: Sequence[str]) -> bool:
    return takes_checkpoint(words) or may_resume_itself(words)


def may_resume_itself(words: Sequence[str]) -> bool:
    return "resum" in " ".join([*words, _source(words)]).lower()


def _source(words: Sequence[str]) -> str:
    for script in scripts_in(words)[:1]:
        with contextlib.suppress(OSError):
            return script.read_text(encoding="utf-8", errors="replace")
    return ""
