"""`gpu-check`: the quick diagnosis, then the long compatibility test on each GPU."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gpuready.base.console import say
from gpuready.checks.facts import WORKER_TIMEOUT, Facts, Options
from gpuready.checks.preflight import gather
from gpuready.checks.proof import kernel_failure
from gpuready.checks.stack import reinstall_bitsandbytes
from gpuready.checks.verdict import conclude
from gpuready.findings import Finding, Report, failed, not_applicable, passed, skipped
from gpuready.project import Project
from gpuready.workers import client
from gpuready.workers.protocol import Message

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
    facts = Facts(project, Options(python=python, device=device, only=diagnosis))
    findings = [finding for finding in gather(facts) if finding.applies]
    if cause := next((finding for finding in findings if finding.blocks()), None):
        reason = skipped(f"follows from {cause.code or cause.id}")
        findings += [replace(reason, id=f"gpu.{step}") for step in STEPS]
    else:
        for index, name in enumerate([gpu.label for gpu in facts.gpus] or ["the CPU"]):
            say(f"Testing {name}...")
            findings += _test_device(facts, index)
    return conclude("gpu-check", facts, findings)


def _test_device(facts: Facts, index: int) -> Iterator[Finding]:
    """In a process of its own, because one CUDA error spoils every later call."""
    request = {"device": facts.options.device, "index": index, "steps": STEPS}
    reply = client.call(facts.interpreter.executable, "gpu_check", request, timeout=WORKER_TIMEOUT)
    messages = {message["step"]: message for message in reply.messages}
    suffix = f".{facts.gpus[index].index}" if len(facts.gpus) > 1 else ""
    fatal = None
    for step in STEPS:
        message = messages.get(step) or {"error": f"the process {reply.failure}", "seconds": 0}
        finding = skipped(f"follows from {fatal}") if fatal else _judge(facts, step, message)
        if finding.status == "fail" and (step not in messages or "CUDA error" in finding.detail):
            fatal = finding.code
        yield replace(finding, id=f"gpu.{step}{suffix}", seconds=round(message["seconds"], 4))


def _judge(facts: Facts, step: str, message: Message) -> Finding:
    if "error" not in message:
        if "unsupported" in message:
            return not_applicable(message["unsupported"])
        return skipped(message["skipped"]) if "skipped" in message else passed(message["detail"])
    if step == "nf4":
        return failed("stack.bitsandbytes", message["error"], reinstall_bitsandbytes(facts))
    return kernel_failure(facts, message["error"], _REMEDY)
