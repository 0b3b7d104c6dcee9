"""What was seen of a command, from the records of all its processes."""

from __future__ import annotations

import itertools
import json
import re
from pathlib import Path
from typing import Any, cast

import msgspec

from gpuready.base.process import Finished
from gpuready.observe.sandbox import Sandbox
from gpuready.workers import client
from gpuready.workers.messages.observer import CELL, Failure, Line, Record, Training
from gpuready.workers.protocol import Error


class Observation(msgspec.Struct, kw_only=True):
    record: Record
    world_size: int
    writes: list[str]
    sends: list[str]
    refused: list[str]  # downloads
    ending: str | None  # how it ended, unless that was well
    last_line: Line | None = None  # of the user's own code, if we ended it
    output: str = ""
    inputs: dict[str, tuple[int, int] | None] = {}  # the size and date of each file that it read

    @property
    def trainings(self) -> list[Training]:
        return self.record["trainings"]

    @property
    def is_complete(self) -> bool:
        """It trained, and then ended well."""
        has_ended = bool(self.trainings) and "saved" in self.trainings[-1]
        return has_ended and not self.ending and "failure" not in self.record


def unshadowed(text: str, box: Sandbox, *, is_json: bool = False) -> str:
    """With the user's own paths in place of the shadow's."""
    for ours, theirs in ((str(box.shadow), str(Path.cwd())), (str(box.root), "")):
        ours, theirs = (json.dumps(path)[1:-1] if is_json else path for path in (ours, theirs))
        text = text.replace(ours, theirs)
    return text


def read_records(box: Sandbox, done: Finished) -> Record:
    """As one. They are named so that they sort by when each process started."""
    texts = (file.read_text("utf-8") for file in sorted(box.scratch.glob("record-*.json")))
    records = [_decoded(unshadowed(text, box, is_json=True)) for text in texts]
    nothing: Record = {"stage": "starting", "reached": [], "substituted": [], "trainings": []}
    failed = [record for record in records if _has_failed(record, done)]
    # A parent's error only repeats that its child has failed.
    failed.sort(key=lambda record: "CalledProcessError" in record["failure"]["message"])
    furthest = sorted(
        records, key=lambda record: (bool(record["trainings"]), bool(record["reached"]))
    )
    whole = nothing | (failed or furthest[-1:] or [nothing])[0]
    if not failed:
        whole.pop("failure", None)
    for key in ("reached", "substituted", "installs", "deletes", "inputs"):
        lists = (cast(list[Any], record.get(key, [])) for record in records)
        whole[key] = [*dict.fromkeys(itertools.chain(*lists))]
    whole["trainings"] = [training for record in records for training in record["trainings"]]
    whole["swallowed"] = [failure for record in records for failure in record.get("swallowed", [])]
    whole["imports"] = {k: v for record in records for k, v in record.get("imports", {}).items()}
    whole["unreached"] = unreached = dict[str, list[tuple[int, int]]]()
    for record in records:
        for file, spans in record.get("unreached", {}).items():
            unreached[file] = [span for span in spans if span in unreached.get(file, spans)]
    if diagnosed := _diagnosed(done):
        whole["failure"] = diagnosed | {"stage": whole["stage"]}
    return whole


def _decoded(text: str) -> Record:
    """Python's JSON, which has NaN."""
    return msgspec.convert(json.loads(text), Record, str_keys=True)


def _has_failed(record: Record, done: Finished) -> bool:
    """A shell may go on after a failure, but it may also only have asked `python -c`."""
    failure = record.get("failure")
    return bool(failure and (failure["line"] or record["reached"] or not done.ok))


def _diagnosed(done: Finished) -> Failure | None:
    """One of our own workers reports what it has diagnosed itself."""
    for error in (message.get("error") for message in client.parse_messages(done.stdout)):
        if isinstance(error, dict) and error.get("code") and "modules" in error:
            return {
                "error": msgspec.convert(error, Error), "message": error["text"], "traceback": "",
                "place": "", "line": None, "source": "", "stage": "starting", "is_ours": False,
                "may_be_chance": False, "keywords": {},
            }  # fmt: skip
    return None


def last_line(box: Sandbox) -> Line | None:
    """From the stacks that its processes print when we end them, the innermost frame first."""
    stacks = box.scratch / "stacks"
    text = stacks.read_text(encoding="unicode_escape", errors="replace") if stacks.exists() else ""
    for file, line in re.findall(r'File "(.*)", line (\d+)', text):
        if CELL in file or (file.startswith(str(box.root)) and "-packages" not in file):
            return unshadowed(file, box), int(line)
    return None
