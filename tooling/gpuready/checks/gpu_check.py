"""`gpu-check`: the quick diagnosis, then the long compatibility test on each GPU."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gpuready.base.console import say
from gpuready.checks.facts import WORKER_TIMEOUT, Facts, Options
from gpuready.checks.preflight import gather
from gpuready.checks.proof import kernel_failure
from gpuready.checks.remedies import reinstall_bitsandbytes
from gpuready.checks.verdict import conclude
from gpuready.findings import Finding, Report, failed, not_applicable, passed, skipped, skipped_for
from gpuready.project import Project
from gpuready.workers import client
from gpuready.workers.messages.gpu_check import GPU_CHECK, GpuCheckRequest, StepResult

STEPS = (
    "versions", "matmul", "reduction", "memory", "gradients", "fp16", "bf16", "attention",
    "convolution", "nf4", "flops", "bandwidth",
)  # fmt: skip
_REMEDY = (
    "look for Xid errors in `dmesg`; if other builds of torch fail too, ask for another machine"
)


def run_gpu_check(project: Project, python: str | None, device: str) -> Report:
    # The preflight's own kernels would stop at the first fault, and these steps go on.
    diagnosis = (
        "python",
        "driver",
        "torch",
        "gpu.present",
        "gpu.visible",
        "gpu.health",
        "gpu.free",
    )
    facts = Facts(project, Options(python=python, device=device, only=diagnosis, every_gpu=True))
    findings = [finding for finding in gather(facts) if finding.applies]
    if cause := next((finding for finding in findings if finding.blocks()), None):
        reason = skipped_for(cause.code or cause.id)
        findings += [replace(reason, id=f"gpu.{step}") for step in STEPS]
    else:
        for index, name in enumerate([gpu.label for gpu in facts.gpus] or ["the CPU"]):
            say(f"Testing {name}...")
            findings += _test_device(facts, index)
    return conclude("gpu-check", facts, findings)


def _test_device(facts: Facts, index: int) -> Iterator[Finding]:
    """In a process of its own, because one CUDA error spoils every later call."""
    request: GpuCheckRequest = {"device": facts.options.device, "index": index, "steps": [*STEPS]}
    python, variables = facts.interpreter.executable, facts.hardware.variables
    reply = client.call(python, GPU_CHECK, request, timeout=WORKER_TIMEOUT, env=variables)
    findings = [replace(_judge(facts, a), seconds=round(a["seconds"], 4)) for a in reply.answers]
    if len(findings) < len(STEPS):
        findings.append(fatal := kernel_failure(facts, str(reply.problem), _REMEDY))
        findings += [skipped_for(str(fatal.code))] * (len(STEPS) - len(findings))
    suffix = f".{facts.gpus[index].index}" if len(facts.gpus) > 1 else ""
    for step, finding in zip(STEPS, findings, strict=True):
        yield replace(finding, id=f"gpu.{step}{suffix}")


def _judge(facts: Facts, result: StepResult) -> Finding:
    detail = result["detail"]
    match result["outcome"]:
        case "passed":
            return passed(detail)
        case "skipped":
            return skipped(detail)
        case "unsupported":
            return not_applicable(detail)
    if result["step"] == "nf4":
        return failed("stack.bitsandbytes", detail, reinstall_bitsandbytes(facts))
    return kernel_failure(facts, detail, _REMEDY)
