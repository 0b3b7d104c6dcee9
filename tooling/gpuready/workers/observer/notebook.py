"""Runs a notebook's cells, which IPython has made Python of: `python -m <this> CELLS.json`."""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from gpuready.workers.observer.record import CannotObserve, do_without

_VARIABLE = re.compile(r"(?<![{$])\{([^{}]+)\}|\$(\w+)")


class Shell:
    """What `get_ipython()` gives, as far as magics and `!` use it."""

    def __init__(self, names: dict[str, Any]):
        self.user_ns = names

    def _expanded(self, text: str) -> str:
        def value(found: re.Match[str]) -> str:
            with contextlib.suppress(Exception):  # then it is the shell's own
                return str(eval(found[1] or found[2], self.user_ns))
            return found[0]

        return _VARIABLE.sub(value, text)

    def system(self, command: str) -> None:
        """As in a notebook, its failure does not stop the next line."""
        print(*self.getoutput(command), sep="\n")

    def getoutput(self, command: str) -> list[str]:
        words = ["bash", "-c", f"exec 2>&1\n{self._expanded(command)}"]
        done = subprocess.run(words, stdout=subprocess.PIPE, text=True, errors="replace")
        return done.stdout.splitlines()

    def run_line_magic(self, name: str, line: str) -> None:
        if name in ("time", "timeit"):
            exec(line, self.user_ns)
        elif name == "cd":
            with contextlib.suppress(OSError):
                os.chdir(os.path.expanduser(" ".join(shlex.split(self._expanded(line)))))
        elif name in ("env", "set_env") and (given := re.match(r"(\w+)[= ]+(.*)", line)):
            os.environ[given[1]] = self._expanded(given[2])
        elif name in ("pip", "conda", "uv", "ls", "mkdir", "cp", "mv", "rm", "cat"):
            self.system(f"{name} {line}")
        elif name == "run":
            self.system(f"python {line}")

    def run_cell_magic(self, name: str, line: str, body: str) -> None:
        if name in ("bash", "sh", "shell"):
            subprocess.run(["bash", "-c", body], check=True)
        elif name == "writefile":
            *flags, file = shlex.split(self._expanded(line))
            with open(file, "a" if flags else "w", encoding="utf-8") as written:
                written.write(body)
        else:
            do_without(f"%%{name}")

    def __getattr__(self, name: str) -> Any:
        raise CannotObserve(f"a rehearsal has no Jupyter kernel, and so no {name}")


def main(file: str) -> None:
    module = sys.modules["__main__"] = ModuleType("__main__")
    shell = Shell(vars(module))
    vars(module).update(get_ipython=lambda: shell, display=lambda *shown, **_: print(*shown))
    del sys.argv[1:]
    for name, source in json.loads(Path(file).read_bytes()).items():
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        exec(compile(source, name, "exec", dont_inherit=True), vars(module))


if __name__ == "__main__":
    main(sys.argv[1])
