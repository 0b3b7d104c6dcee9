"""uv in place of pip where it is there, with pip's sources. Whatever it fails at, pip then does."""

from __future__ import annotations

import ast
import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpuready.base import process
from gpuready.machine.interpreter import Interpreter
from gpuready.repair.pip import LONGEST_STEP

_SOURCES = ("index-url", "extra-index-url", "find-links", "trusted-host", "constraint")


@dataclass(frozen=True)
class Uv:
    program: str
    interpreter: Interpreter

    @classmethod
    def find(cls, interpreter: Interpreter) -> Uv | None:
        """Only a virtualenv is sure to be laid out as uv lays out a prefix."""
        program = shutil.which("uv")
        return cls(program, interpreter) if program and interpreter.in_venv else None

    def resolve(self, requirements: Sequence[str], also: str | None) -> list[str] | None:
        """What else must be fetched, as exact requirements."""
        done = self._install(["--dry-run", *self._sources(also, _SOURCES), *requirements])
        found = re.findall(r"^ \+ ([\w.-]+)==(\S+)$", done.stderr, re.MULTILINE)
        return [f"{name}==={version}" for name, version in found] if done.ok else None

    def download_and_unpack(
        self, requirements: Sequence[str], also: str | None, root: Path
    ) -> bool:
        return self._unpack([*self._sources(also, _SOURCES[:-1]), *requirements], root)

    def unpack(self, found_in: Sequence[str], root: Path) -> bool:
        return self._unpack(["--no-index", "--reinstall", *found_in], root)

    def _unpack(self, arguments: list[str], root: Path) -> bool:
        prefix = root.joinpath(*self.interpreter.prefix.parts[1:])
        # A rehearsal cannot write bytecode, and would otherwise compile torch every time.
        done = self._install(
            ["--no-deps", "--compile-bytecode", "--prefix", str(prefix), *arguments]
        )
        (prefix / ".lock").unlink(missing_ok=True)
        return done.ok

    @cached_property
    def _settings(self) -> dict[str, str]:
        """pip's, of which its variables outrank its files."""
        listed = process.run([sys.executable, "-m", "pip", "config", "list"]).stdout
        return {
            key: ast.literal_eval(value)
            for section in ("global", "install", ":env:")
            for key, value in re.findall(rf"^{section}\.([\w-]+)=(.+)$", listed, re.MULTILINE)
        }

    def _sources(self, also: str | None, keys: Sequence[str]) -> list[str]:
        flags = [f"--{key}={item}" for key in keys for item in self._settings.get(key, "").split()]
        flags += [f"--extra-index-url={also}"] if also else []
        flags += ["--no-index"] * (self._settings.get("no-index") in ("1", "true", "yes", "on"))
        return [*flags, "--index-strategy=unsafe-best-match"]  # which is what pip does

    def _install(self, arguments: list[str]) -> process.Finished:
        python = ["--python", str(self.interpreter.executable)]
        command = [self.program, "pip", "install", "--no-config", "--color=never", *python]
        certificates = os.environ.get("SSL_CERT_FILE") or self._settings.get("cert")
        env = {"SSL_CERT_FILE": certificates, "UV_EXACT": None}
        return process.run([*command, *arguments], env=env, timeout=LONGEST_STEP)
