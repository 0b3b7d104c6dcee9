"""A scratch project with a generated model, in which our commands run as a user would run them."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from gpuready.base import process
from gpuready.base.errors import EXIT_UNPROVEN
from gpuready.engine import tiny
from gpuready.findings import Finding, failed, skipped
from gpuready.hardware.record import Record
from gpuready.machine.gpu import Gpu

REPORT_IT = "report this, with the record"
# For a part that hangs. On a GPU, its record is then written within a lease of ten minutes.
_PART_SECONDS = {"cuda": 540, "cpu": 1800}
_NOT_INSTALLED = ("torch.missing", "stack.missing", "stack.incompatible", "cuda.no-toolkit")
# On a GPU, 450 million parameters: too large for any cache, and small enough for an 8 GB card.
# The embeddings are tied, so that generating a token reads every weight.
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_MODELS = {"cuda": (32000, 1536, 4096, 16), "cpu": (2048, 256, 704, 2)}


class Output(NamedTuple):
    finished: process.Finished
    json: dict[str, Any]

    @property
    def is_unproven(self) -> bool:
        return self.finished.returncode == EXIT_UNPROVEN and bool(self.json)

    @property
    def problem(self) -> Finding | None:
        """A package that is absent or too old leaves the question open. All else fails."""
        if self.finished.ok and self.json:
            return None
        said = self.json.get("summary") or self.json.get("error")
        detail = said or f"it {self.finished.ending}: {self.finished.tail(3)}"
        cause = self.json.get("cause") or self.json.get("code")
        blamed = (check for check in self.json.get("checks", ()) if check["code"] == cause)
        fix = next(blamed, self.json).get("fix")
        if cause in _NOT_INSTALLED or self.is_unproven:
            return skipped(detail, fix)
        return failed(cause or "hardware.failed", detail, fix)


@dataclass
class Workspace:
    folder: Path
    python: Path
    device: str
    gpus: Sequence[Gpu]
    record: Record

    def begin(self, part: str) -> None:
        self._part, self._deadline = part, time.monotonic() + _PART_SECONDS[self.device]

    @property
    def python_flag(self) -> tuple[str, str]:
        return "--python", str(self.python)

    @cached_property
    def model(self) -> Path:
        config = tiny.DENSE | dict(zip(_SIZES, _MODELS[self.device], strict=True))
        heads = config["hidden_size"] // 64
        config |= {"num_attention_heads": heads, "num_key_value_heads": heads // 4}
        config |= {"max_position_embeddings": 4096, "tie_word_embeddings": True}
        return tiny.write_tiny(self.folder / "model", config)

    def gpuready(self, task: str, *arguments: str) -> Output:
        return self.run(task, [sys.executable, "-m", "gpuready", task, "--json", *arguments])

    def run(self, name: str, command: Sequence[process.Argument], stdin: str = "") -> Output:
        """Each command enters the record as it ends, in case the machine goes before the part."""
        start = time.monotonic()
        finished = process.run(
            command,
            cwd=self.folder,
            env={"HF_HUB_OFFLINE": "1"},
            stdin=stdin or None,
            timeout=max(self._deadline - start, 1),
        )
        try:
            output = Output(finished, json.loads(finished.stdout))
        except ValueError:
            output = Output(finished, {})
        self.record.commands[f"{self._part}: {name}"] = {
            "command": process.quote(command),
            "exit_code": finished.returncode,
            "seconds": round(time.monotonic() - start, 1),
            "output": output.json,
            "stdout": "" if output.json else finished.stdout[-4000:],
            "stderr": "\n".join(finished.stderr.splitlines()[-10 if finished.ok else -100 :]),
        }
        self.record.write()
        return output
