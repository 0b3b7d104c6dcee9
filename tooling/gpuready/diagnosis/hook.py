"""`watch --on-exit`: a line for the shell, checked before the run and run after it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping

from gpuready.base import process
from gpuready.base.console import say
from gpuready.base.errors import UserError
from gpuready.base.relay import Relay


class Hook:
    def __init__(self, line: str):
        # dash reads `upload &> log; poweroff` as "upload in the background, and power off now".
        self._shell, self._line = shutil.which("bash") or "/bin/sh", line
        if not (parsed := process.run([self._shell, "-n", "-c", line])).ok:
            reason = parsed.stderr.strip().partition("\n")[0]
            raise UserError(
                f"the shell cannot read --on-exit: {reason}", "close its quotes and brackets"
            )
        program = re.match(r"\s*([\w./-]+)(?:[\s;]|$)", line)
        if program and not process.run([self._shell, "-c", f"command -v -- {program[1]}"]).ok:
            say(
                f"warning: --on-exit names {program[1]}, which is not a program that can be run now"
            )

    def run(self, variables: Mapping[str, str], relay: Relay) -> process.Finished:
        """Its output goes through the relay, so that `echo` works when the terminal has gone."""
        relay.to_stderr, relay.listener = True, None
        relay.note("running --on-exit", show=False)
        relay.flush_to_disk()  # it may switch the machine off
        try:
            with relay.channels() as (out, err):
                child = subprocess.Popen(
                    [self._shell, "-c", self._line],
                    env={**os.environ, **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                )
            return process.Finished(child.wait(), "", "")
        finally:
            relay.drain()
