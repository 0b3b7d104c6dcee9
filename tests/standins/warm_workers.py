"""The real workers, forked from a process that has imported torch once.

`WarmWorkers.python` is a program that can be started in place of the interpreter. It hands its
arguments, streams, variables and signals to such a fork, and ends as the fork does. What a library
reads from its variables as it is imported is therefore that of the server, and the
kernel does not confine a rehearsal there.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gpuready
from gpuready.observe.sandbox import Sandbox
from gpuready.workers import client

SERVER = """
import atexit, gc, importlib, json, os, runpy, select, signal, socket, sys, threading, types
package = sys.modules["gpuready"] = types.ModuleType("gpuready")
package.__path__ = [sys.argv[1]]
listener = socket.socket(socket.AF_UNIX)
listener.bind(sys.argv[2])
listener.listen(16)
os.dup2(2, 1)  # which tells the test that it can connect
import bitsandbytes, torch.distributed.run, transformers.models.llama.modeling_llama
import gpuready.workers.tracing.trace
for name in ("run", "merge", "evaluate", "sharding"):
    __import__(f"gpuready.workers.training.{name}")
transformers.AutoModelForCausalLM, transformers.AutoTokenizer
gc.freeze()

def run(streams, arguments, variables, folder):
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    first, *rest = arguments[arguments[0] == "-u":]
    sys.argv = rest if first in ("-c", "-m") else [first, *rest]
    code = 0
    if is_observed := "GPUREADY_OBSERVER" in variables:  # as its sitecustomize would
        atexit._clear()
        importlib.import_module("gpuready.workers.observer.hooks").install()
    try:
        if first == "-c":
            exec(rest[0], {"__name__": "__main__"})
        elif first == "-m":
            runpy.run_module(rest[0], run_name="__main__")
        else:
            sys.path[0] = os.path.dirname(os.path.abspath(first))
            runpy.run_path(os.path.abspath(first), run_name="__main__")
    except SystemExit as ending:
        code = ending.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        code = 1
    if is_observed:
        atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code if isinstance(code, int) else 1)

def attend(caller):
    _, streams, *_ = socket.recv_fds(caller, 1, 3)
    request = json.loads(caller.makefile("rb", 0).readline())
    if not (child := os.fork()):
        run(streams, *request)
    def obey():
        while number := caller.recv(1):
            os.kill(child, number[0])
        os.kill(child, signal.SIGKILL)
    threading.Thread(target=obey, daemon=True).start()
    caller.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

signal.signal(signal.SIGCHLD, lambda *_: os.wait())  # so that `time` counts the forks
while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
    with listener.accept()[0] as caller:
        if not os.fork():
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                attend(caller)
            finally:
                os._exit(0)
os._exit(0)
"""
CALLER = """
import json, os, signal, socket, sys
server = socket.socket(socket.AF_UNIX)
server.connect(sys.argv[1])
socket.send_fds(server, [b"."], [0, 1, 2])
server.sendall(json.dumps([sys.argv[2:], dict(os.environ), os.getcwd()]).encode() + b"\\n")
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: server.sendall(bytes([number])))
if (code := int(server.recv(16))) < 0:
    if -code in (signal.SIGINT, signal.SIGTERM):
        signal.signal(-code, signal.SIG_DFL)
    os.kill(os.getpid(), -code)
sys.exit(code)
"""
_CALL, _CALL_RANKS, _CONTAIN = client.call, client.call_ranks, Sandbox.run


def divert(python, patch=setattr):
    """Start every worker with that program, whichever interpreter gpuready has chosen."""
    patch(client, "call", lambda _, *rest, **options: _CALL(python, *rest, **options))
    patch(
        Sandbox,
        "run",
        lambda box, words, **options: _CONTAIN(box, [str(python), *words[1:]], **options),
    )
    patch(
        client,
        "call_ranks",
        lambda launcher, *rest, **options: _CALL_RANKS([python, *launcher[1:]], *rest, **options),
    )


class WarmWorkers:
    def __init__(self, python):
        self._folder = Path(tempfile.mkdtemp())  # a socket's path must be short
        self.python, address = self._folder / "python", str(self._folder / "socket")
        (caller := self._folder / "caller.py").write_text(CALLER)
        command = shlex.join([sys.executable, "-IS", str(caller), address])
        # torchrun starts its ranks with PYTHON_EXEC.
        self.python.write_text(f'#!/bin/sh\nexport PYTHON_EXEC="$0"\nexec {command} "$@"\n')
        self.python.chmod(0o755)
        offline = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        self._server = subprocess.Popen(
            [python, "-c", SERVER, Path(gpuready.__file__).parent, address],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | offline,
        )
        self._server.stdout.read()

    def serve(self, monkeypatch):
        divert(self.python, monkeypatch.setattr)

    def run(self, script, *arguments, stdin=None):
        """What a script prints. It can import gpuready's workers."""
        command = [self.python, "-c", script, *map(str, arguments)]
        done = subprocess.run(command, input=stdin or "", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def close(self):
        self._server.communicate()
        shutil.rmtree(self._folder)
