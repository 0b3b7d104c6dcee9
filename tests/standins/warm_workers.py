"""The real workers, forked from a process that has imported torch once."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import gpuready
from gpuready.base.process import Finished
from gpuready.workers import client

SERVER = """
import json, os, sys, types
package = sys.modules["gpuready"] = types.ModuleType("gpuready")
package.__path__ = [sys.argv[1]]
requests, replies = sys.stdin, os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
import bitsandbytes, gpuready.workers.training.memory, gpuready.workers.training.run
from gpuready.workers.protocol import serve
for line in requests:
    if not (child := os.fork()):
        serve(*json.loads(line))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=replies, flush=True)
"""


class WarmWorkers:
    def __init__(self, python):
        offline = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        self._server = subprocess.Popen(
            [python, "-c", SERVER, Path(gpuready.__file__).parent],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | offline,
            text=True,
        )

    def serve(self, monkeypatch):
        monkeypatch.setattr(client, "call", self.call)
        monkeypatch.setattr(client, "call_ranks", self.call)

    def call(self, _python, worker, request, **_):
        with tempfile.TemporaryDirectory() as mailbox:
            Path(mailbox, "request").write_text(json.dumps(request, default=str))
            print(json.dumps([worker.module, mailbox]), file=self._server.stdin, flush=True)
            finished = Finished(int(self._server.stdout.readline()), "", "")
            return client._reply(worker, Path(mailbox, "answers-0").read_text(), finished)

    def close(self):
        self._server.communicate()
