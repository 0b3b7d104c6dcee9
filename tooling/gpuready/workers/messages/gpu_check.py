"""The long test of one device."""

from __future__ import annotations

from typing import Literal, TypedDict

from gpuready.workers.protocol import Worker

Outcome = Literal["passed", "failed", "skipped", "unsupported"]


class GpuCheckRequest(TypedDict):
    device: str
    index: int
    steps: list[str]


class StepResult(TypedDict):
    step: str
    outcome: Outcome
    detail: str
    seconds: float


GPU_CHECK: Worker[GpuCheckRequest, StepResult] = Worker("gpu_check")
