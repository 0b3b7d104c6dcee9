"""The real pip, forked from a process that has imported it once in each target interpreter."""

import importlib.util
import json
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

from gpuready.base import process

SERVER = """
import gc, importlib.util, json, os, sys, tempfile
spec = importlib.util.spec_from_file_location("pip", sys.argv[1])
spec.loader.exec_module(sys.modules.setdefault("pip", importlib.util.module_from_spec(spec)))
from pip._internal.cli.main import main
from pip._internal.commands import index, install, wheel
import pip._internal.metadata.importlib, pip._internal.resolution.resolvelib.resolver
gc.disable()
for line in sys.stdin:
    if not (child := os.fork()):
        arguments, variables, folder = json.loads(line)
        os.environ.clear()
        os.environ.update(variables)
        tempfile.tempdir = None
        for number in (1, 2):
            os.dup2(os.open(f"{folder}/{number}", os.O_WRONLY | os.O_CREAT), number)
        code = main(arguments)
        sys.stdout.flush()
        os._exit(code)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


class WarmPip:
    def __init__(self):
        self._servers = {}

    def serve(self, monkeypatch):
        monkeypatch.setattr("gpuready.repair.pip.process", SimpleNamespace(run=self._run))

    def _run(self, command, *, env, **_):
        python, *arguments = command[command.index("--python") + 1 :]
        if python not in self._servers:
            self._servers[python] = subprocess.Popen(
                [python, "-I", "-c", SERVER, importlib.util.find_spec("pip").origin],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        server = self._servers[python]
        # pip's older way to list packages would remember those that it saw when it was imported.
        variables = {**os.environ, **env, "_PIP_USE_IMPORTLIB_METADATA": "1"}
        variables = {name: value for name, value in variables.items() if value is not None}
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps([arguments, variables, folder]), file=server.stdin, flush=True)
            code = int(server.stdout.readline())
            return process.Finished(code, *(Path(folder, name).read_text() for name in "12"))

    def close(self):
        for server in self._servers.values():
            server.communicate()
