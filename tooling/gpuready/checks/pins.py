"""The versions that a script asks for, beside those that it was rehearsed with."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from gpuready.base import textfile
from gpuready.checks.framework import check
from gpuready.facts.commands import Commands
from gpuready.findings import Finding, passed, warned
from gpuready.machine.environment import Environment
from gpuready.machine.packages import Packages, satisfies
from gpuready.observe.observation import Observation

_JUDGED = ("transformers", "trl", "peft", "accelerate", "datasets")
_USUAL_FILE = "requirements.txt"


@dataclass(frozen=True)
class Pins:
    differences: list[tuple[str, Requirement]]  # each with who asks for it
    installed: dict[str, str]

    @classmethod
    def of(cls, seen: Observation, packages: Packages) -> Pins:
        words = seen.record["installs"]
        files = [word for word in words if word.endswith(".txt")]
        asked = [("its pip install", word) for word in (*words, *_lines_of(files))]
        asked += [(_USUAL_FILE, line) for line in _lines_of({_USUAL_FILE} - {*files})]
        differences = []
        for who, text in asked:
            with contextlib.suppress(InvalidRequirement):
                found = packages.get((demand := Requirement(text)).name.lower())
                if found and found.name in _JUDGED and not satisfies(found.version, demand):
                    differences.append((who, demand))
        return cls(differences, {name: str(packages[name]) for name in _JUDGED if name in packages})

    @property
    def wanted(self) -> list[str]:
        return list(dict.fromkeys(f"{d.name}{d.specifier}" for _, d in self.differences))

    @property
    def are_installed_by_it(self) -> bool:
        return any(who != _USUAL_FILE for who, _ in self.differences)

    @property
    def caveat(self) -> str:
        have = dict.fromkeys(self.installed[demand.name.lower()] for _, demand in self.differences)
        who = " and ".join(dict.fromkeys(who for who, _ in self.differences))
        return f"This answer is for {', '.join(have)}, but {who} asks for {', '.join(self.wanted)}"


def _lines_of(files: Iterable[str]) -> Iterable[str]:
    for file in files:
        with contextlib.suppress(OSError, textfile.NotText):
            yield from re.sub("#.*", "", textfile.read_text(Path(file))).splitlines()


@check("stack.pins", title="The command was rehearsed with the versions that it asks for")
def pins(observation: Observation, environment: Environment, commands: Commands) -> Finding:
    found = Pins.of(observation, environment.packages)
    if not found.differences:
        return passed(f"rehearsed with {', '.join(found.installed.values())}")
    install = commands.install(*found.wanted)
    fix = f"use these versions on the GPU machine, or run `{install}` and check again"
    return warned("stack.other-versions", found.caveat.replace("This", "this", 1), fix)
