"""The long test of the devices, in one process for each."""

from __future__ import annotations

from typing import Literal, TypedDict

from gpuready.workers.protocol import Worker

# A step that "failed" raised an error, which software can cause. A "wrong" one gave a wrong result.
Outcome = Literal["passed", "failed", "wrong", "skipped", "unsupported"]


class _Steps(TypedDict):
    device: str
    index: int
    steps: list[str]


class GpuCheckRequest(_Steps, total=False):
    seconds: float  # of load
    count: int  # of devices
    folder: str  # where their processes meet; one whose folder is gone ends itself
    shared: bool  # someone else uses this GPU, and must be left memory


class StepResult(TypedDict):
    step: str
    outcome: Outcome
    detail: str
    figures: dict[str, float]
    seconds: float


GPU_CHECK: Worker[GpuCheckRequest, StepResult] = Worker("gpu_check")
