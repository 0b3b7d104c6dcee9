"""One Python interpreter: its version, its platform and where it finds packages."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from gpuready import workers
from gpuready.base import process, system
from gpuready.base.commands import command, short_path
from gpuready.base.errors import UserError
from gpuready.base.files import nearest_existing
from gpuready.machine.gpu import Pair, dotted, pair
from gpuready.machine.repair_state import REPAIR_FOLDER, Phase, read_phase
from gpuready.workers.client import parse_messages

OLDEST_PYTHON = (3, 10)
_TIMEOUT = 30


class PythonTooOld(UserError):
    pass


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    version: tuple[int, ...]
    prefix: Path
    in_venv: bool
    path: tuple[Path, ...]
    site: Path
    user_site: Path
    stdlib: Path
    include: Path
    system: str
    arch: str
    glibc: Pair | None
    torch: Path | None  # the package's folder

    @property
    def kind(self) -> str:
        if (self.prefix / "conda-meta").is_dir():
            return "conda"
        settings = self.prefix / "pyvenv.cfg"
        if (
            self.in_venv
            and settings.is_file()
            and "\nuv = " in settings.read_text(encoding="utf-8", errors="replace")
        ):
            return "uv"
        return "venv" if self.in_venv else "system"

    @property
    def externally_managed(self) -> bool:
        return not self.in_venv and (self.stdlib / "EXTERNALLY-MANAGED").exists()

    @property
    def install_site(self) -> Path:
        """Where pip would put torch: the user's own folder, if torch is there or must go there."""
        if self.in_venv:
            return self.site
        in_use = (self.user_site / REPAIR_FOLDER).exists() or (
            self.torch and self.torch.parent == self.user_site
        )
        is_writable = os.access(nearest_existing(self.site), os.W_OK)
        return self.site if is_writable and not in_use else self.user_site

    @property
    def repair_folder(self) -> Path:
        return self.install_site / REPAIR_FOLDER

    @property
    def half_changed(self) -> bool:
        """Whether a repair stopped, or is still, between moving the first file and the last."""
        return read_phase(self.repair_folder / "current") not in (None, Phase.VERIFYING, Phase.DONE)

    @property
    def markers(self) -> dict[str, str]:
        """What a requirement's marker must know about this interpreter rather than ours."""
        return {
            "python_version": dotted(self.version[:2]),
            "python_full_version": dotted(self.version),
            "platform_system": self.system,
            "platform_machine": self.arch,
        }

    def pip_install(self, *requirements: str) -> process.Command:
        """The command with which a user installs into this interpreter."""
        command = self._pip("install", *requirements)
        # NGC images pin their own builds with this, and pip then refuses any other.
        unpinned = "PIP_CONSTRAINT=/dev/null " if os.environ.get("PIP_CONSTRAINT") else ""
        return process.Command(unpinned + command)

    def pip_uninstall(self, name: str) -> process.Command:
        return self._pip("uninstall", name)

    def _pip(self, action: str, *arguments: str) -> process.Command:
        python = short_path(self.executable)
        if any((folder / "pip").is_dir() for folder in self.path):
            return process.quote([python, "-m", "pip", action, *arguments])
        if self.kind == "uv":
            return process.quote(["uv", "pip", action, "--python", python, *arguments])
        return process.quote(["pip", "--python", python, action, *arguments])


def read_interpreter(name: process.Argument) -> Interpreter:
    """Describe the interpreter at a path, on PATH, or inside an environment's folder."""
    path = Path(name).expanduser()
    program = shutil.which(system.python_in(path) if path.is_dir() else os.path.expanduser(name))
    remedy = f"name an interpreter that exists, or make one with `{command('setup')}`"
    if program is None:
        raise UserError(f"there is no Python at {os.fspath(name)}", remedy)
    script = Path(workers.__file__).with_name("interpreter.py").read_text(encoding="utf-8")
    done = process.run([program, "-c", script], timeout=_TIMEOUT)
    facts = (parse_messages(done.stdout) or [{}])[-1]
    if "version" in facts and tuple(facts["version"]) < OLDEST_PYTHON:
        raise PythonTooOld(
            f"{short_path(program)} is Python {dotted(facts['version'])};"
            f" {dotted(OLDEST_PYTHON)} or later is needed",
            command("setup"),
        )
    if "prefix" not in facts:
        raise UserError(
            f"{program} is not a working Python: it {done.ending} {done.tail()}".strip(), remedy
        )
    return Interpreter(
        executable=Path(facts["executable"]),
        version=tuple(facts["version"]),
        prefix=Path(facts["prefix"]),
        in_venv=facts["in_venv"],
        path=tuple(map(Path, facts["path"])),
        site=Path(facts["site"]),
        user_site=Path(facts["user_site"]),
        stdlib=Path(facts["stdlib"]),
        include=Path(facts["include"]),
        system=facts["system"],
        arch=facts["arch"],
        glibc=pair(facts["libc"].split()[-1]) if facts["libc"] else None,
        torch=Path(facts["torch"]) if facts["torch"] else None,
    )
