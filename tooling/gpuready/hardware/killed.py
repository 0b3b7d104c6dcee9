"""`python -m gpuready.hardware.killed OUTPUT train ...` is killed at its first checkpoint."""

from __future__ import annotations

import os
import runpy
import sys
import threading
import time
from pathlib import Path

from gpuready.base.system import stop_process
from gpuready.workers.checkpoints import find_checkpoints


def _kill_at_checkpoint(output: Path) -> None:
    while not find_checkpoints(output):
        time.sleep(0.005)
    stop_process(os.getpid(), force=True, whole_group=False)


if __name__ == "__main__":
    folder = Path(sys.argv.pop(1))
    threading.Thread(target=_kill_at_checkpoint, args=(folder,), daemon=True).start()
    runpy.run_module("gpuready", run_name="__main__")
