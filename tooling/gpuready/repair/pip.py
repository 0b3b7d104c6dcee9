"""Our own pip, working for the target interpreter, which therefore needs none of its own.

Nothing here changes the target: wheels are fetched into a work folder and unpacked beside it.
"""

from __future__ import annotations

import json
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import parse_wheel_filename

from gpuready.base import process
from gpuready.base.errors import UserError
from gpuready.findings.signatures import recognise
from gpuready.machine.interpreter import Interpreter

_LISTING_TIMEOUT = 90
# Having a limit also lets Ctrl-C end the second Python that `pip --python` starts.
LONGEST_STEP = 6 * 3600
_ROUTINE_WARNING = re.compile(r"WARNING: (Location|pip index is|Retrying)|\s*$")


class PipFailed(UserError):
    pass


def by_name(wheels: Sequence[Path]) -> list[str]:
    """Given a file, an installer records its path, and `pip freeze` would then print that."""
    arguments = []
    for wheel in wheels:
        name, version, *_ = parse_wheel_filename(wheel.name)
        arguments += ["--find-links", wheel.parent.as_uri(), f"{name}=={version}"]
    return arguments


@dataclass(frozen=True)
class Pip:
    interpreter: Interpreter
    work: Path

    def versions(self, name: str, index: str | None = None) -> list[str]:
        """What one index, or else pip's configured sources, has for this interpreter."""
        impatient = ["--retries", "1", "--timeout", "15"]
        done = self._run(["index", "versions", name, *impatient], index, timeout=_LISTING_TIMEOUT)
        listing = re.search(r"^Available versions: (.+)$", done.stdout, re.MULTILINE)
        return listing[1].split(", ") if listing else []

    def fetch(self, requirements: Sequence[str], index: str | None = None) -> list[Path]:
        """Exactly these wheels, without what they depend on."""
        folder = Path(tempfile.mkdtemp(prefix="wheels-", dir=self.work))
        if requirements:
            arguments = ["wheel", "--no-deps", "--prefer-binary", "--wheel-dir", str(folder)]
            self._must("download", [*arguments, *requirements], index)
        return sorted(folder.glob("*.whl"))

    def resolve(
        self, requirements: Sequence[str], also: str | None, *, constrained: bool
    ) -> list[str]:
        """What else must be fetched, given what is installed, as exact requirements."""
        report = self.work / "resolution.json"
        arguments = ["install", "--dry-run", "--prefer-binary", "--report", str(report)]
        extra = ["--extra-index-url", also] if also else []
        command = [*arguments, *extra, *requirements]
        self._must("find versions that work together", command, constrained=constrained)
        return [
            f"{item['metadata']['name']}==={item['metadata']['version']}"
            for item in json.loads(report.read_text(encoding="utf-8"))["install"]
            if not item["is_direct"]
        ]

    def unpack(self, wheels: Sequence[Path], root: Path, *, user: bool) -> None:
        """Install beneath `root`, as if it were the top of the file system."""
        arguments = ["--isolated", "install", "--no-index", "--no-deps", "--ignore-installed"]
        arguments += ["--no-warn-script-location", "--root-user-action=ignore", "--root", str(root)]
        self._must("unpack the wheels", arguments + by_name(wheels) + ["--user"] * user, show=False)

    def _must(
        self,
        doing: str,
        arguments: list[str],
        index: str | None = None,
        show: bool = True,
        constrained: bool = False,
    ) -> None:
        show = show and not constrained and sys.stderr.isatty()  # that try may fail harmlessly
        done = self._run(arguments, index, show=show, constrained=constrained)
        if done.ok:
            return
        lines = [line for line in done.stderr.splitlines() if not _ROUTINE_WARNING.match(line)]
        crashed = any(line.startswith("Traceback") for line in lines)
        said = "".join(f"\n  {line[:300]}" for line in lines[-1 if crashed else -8 :])
        raise PipFailed(
            f"pip could not {doing}; nothing was changed{said}",
            f"{self._remedy(done.stderr)}, then try again",
        )

    def _remedy(self, stderr: str) -> str:
        if not stderr:  # it went straight to the terminal
            return "fix what pip says above, such as a full disk or quota, or the network"
        if (signature := recognise(stderr)) and signature.code == "host.disk":
            return f"free space or quota on the disk of {self.work}, or run `pip cache purge`"
        if signature and signature.code.startswith("stack.") and (fix := signature.fix()):
            return fix
        return "check the network and pip's sources"

    def _run(
        self,
        arguments: list[str],
        index: str | None,
        *,
        show: bool = False,
        constrained: bool = False,
        timeout: float = LONGEST_STEP,
    ) -> process.Finished:
        # /tmp is often small, and pip holds whole wheels there.
        env: dict[str, str | None] = {"TMPDIR": str(self.work), "PIP_NO_INPUT": "1"}
        if not constrained:  # an empty value would not override a `constraint` in pip.conf
            env["PIP_CONSTRAINT"] = os.devnull
        uv_index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
        if uv_index and not os.environ.get("PIP_INDEX_URL"):
            env["PIP_INDEX_URL"] = re.sub(r"^[\w.-]+=", "", uv_index)  # uv allows NAME=URL
        if "--isolated" in arguments:
            env["PIP_CONFIG_FILE"] = os.devnull
        if index:  # pip can add sources but not drop them, so the others are pointed here too
            nowhere = self.work / "no-links"
            nowhere.mkdir(exist_ok=True)
            env |= {
                "PIP_INDEX_URL": index,
                "PIP_EXTRA_INDEX_URL": index,
                "PIP_FIND_LINKS": nowhere.as_uri(),
            }
        pip = [sys.executable, "-m", "pip", "--python", str(self.interpreter.executable)]
        command = [*pip, "--disable-pip-version-check", *arguments]
        # pip would hand our own PYTHONPATH on to the target.
        return process.run(command, env={**env, "PYTHONPATH": None}, show=show, timeout=timeout)
