"""Whether a failed run is worth starting again, and with what command."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from gpuready.diagnosis.saver import State
from gpuready.findings import Report
from gpuready.plan.checkpoints import newest_whole, set_aside_torn, to_resume
from gpuready.trainers.resume import may_resume_itself, with_checkpoint

_MAY_PASS = ("run.collective-failed", "run.port-in-use", "run.stalled")
# These may pass only if the network is what failed.
_MAY_BE_THE_NETWORK = (
    "model.unavailable",
    "data.missing",
    "run.tracker",
    "run.script-error",
    "run.unknown",
)
_NETWORK = re.compile(
    r"Connection ?(?:Error|Reset|Aborted|Refused)|(?:Connect|Read)(?:Timeout|Error)|IncompleteRead"
    r"|ChunkedEncodingError|RemoteDisconnected|RemoteProtocolError|couldn't connect to"
    r"|(?:Read|Connection) timed out|failure in name resolution|Network is unreachable"
    r"|\b(?:429|50[0234]) (?:Client|Server) Error|Server error '50[0234]|CAS service error",
    re.IGNORECASE,
)


def may_pass(report: Report) -> bool:
    if report.cause not in _MAY_BE_THE_NETWORK:
        return report.cause in _MAY_PASS
    is_offline = os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")
    if report.cause == "model.unavailable" and is_offline:
        return False
    return bool(_NETWORK.search(report.extra["evidence"]["text"]))


def going_on(
    command: Sequence[str], state: State | None
) -> tuple[Sequence[str], Path | None] | None:
    """The command, and the folder that it resumes in. None if it would lose what was trained."""
    for after, pair in enumerate(itertools.pairwise(map(os.path.basename, command)), 2):
        if pair == ("gpuready", "train"):
            flag = [] if "--resume" in command else ["--resume"]
            return [*command[:after], *flag, *command[after:]], None
    if state is None:
        return (command, None) if may_resume_itself(command) else None
    if (checkpoint := to_resume(folder := Path(state.folder))) is None:
        set_aside_torn(folder, None)
        return command, None
    whole = newest_whole(folder)
    if not whole or whole[1].global_step > state.step:  # which is then an earlier run's
        return None
    resumed = with_checkpoint(command, checkpoint)
    if not (resumed or may_resume_itself(command)):
        return None
    set_aside_torn(folder, checkpoint)
    return resumed or command, folder
