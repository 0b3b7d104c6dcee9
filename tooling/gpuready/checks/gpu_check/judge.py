"""From what was measured to findings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpuready.checks import health
from gpuready.checks.gpu_check import links, readings, speed
from gpuready.checks.gpu_check.measure import STEPS, Device, Measurements
from gpuready.checks.proof import kernel_failure
from gpuready.facts import Facts
from gpuready.findings import Finding, failed, not_applicable, passed, skipped, skipped_for
from gpuready.machine.driver import read_driver
from gpuready.workers.messages.gpu_check import StepResult

_REMEDY = (
    "look for Xid errors in `dmesg`; if other builds of torch fail too, ask for another machine"
)
_TITLES = STEPS | {
    "speed": "The GPU is as fast as a sound one of its model",
    "heat": "Neither heat nor the power supply slows the GPU",
    "xid": "The driver raises no Xid errors",
    "siblings": "No GPU lags behind the others",
    "peer-copy": "Copies between GPUs are right",
    "all-reduce": "An all-reduce is right and fast",
    "after-load": "The load left no new faults",
}


def judge(facts: Facts, measured: Measurements) -> list[Finding]:
    findings, slow = list[Finding](), list[Device]()
    for device in measured.devices:
        suffix = f".{device.gpu.index}" if device.gpu and len(measured.devices) > 1 else ""
        own = [
            f for step, finding in _steps(facts, device) for f in _named(step, [finding], suffix)
        ]
        if device.gpu:
            own += _named("speed", speed.against_a_sound_card(device), suffix)
            own += _named("heat", [readings.heat(device)], suffix)
            own += _named("xid", readings.xids(device), suffix)
        slow += [device] * any(f.code == "gpu.slow" and f.blocks() for f in own)
        findings += own
    findings += _named("siblings", speed.siblings(measured.devices, slow))
    for step, judge_link in (("peer-copy", links.peer_copy), ("all-reduce", links.all_reduce)):
        if step in measured.links:
            findings += _named(step, [judge_link(facts, measured.links[step])])
        elif len(measured.devices) > 1:
            findings += _named(step, [skipped("it needs whole GPUs that all work")])
    if facts.on_gpu and not any(f.code == "gpu.unhealthy" and f.blocks() for f in findings):
        findings += _named("after-load", _new_faults())
    return findings


def wrong_results(measured: Measurements) -> bool:
    """Whether a device computed or moved data wrongly. An error alone may be the software's."""
    replies = [device.reply for device in measured.devices] + measured.links.get("all-reduce", [])
    return any(a["outcome"] == "wrong" and a["step"] != "nf4" for r in replies for a in r.answers)


def _named(step: str, findings: Iterable[Finding], suffix: str = "") -> list[Finding]:
    return [replace(f, id=f"gpu.{step}{suffix}", title=_TITLES[step]) for f in findings]


def _steps(facts: Facts, device: Device) -> Iterator[tuple[str, Finding]]:
    reply = device.reply
    findings = [
        replace(_step(facts, device, answer), seconds=round(answer["seconds"], 4))
        for answer in reply.answers
    ]
    if len(findings) < len(STEPS):
        findings.append(fatal := kernel_failure(facts.commands, str(reply.problem), _REMEDY))
        findings += [skipped_for(str(fatal.code))] * (len(STEPS) - len(findings))
    return zip(STEPS, findings, strict=True)


def _step(facts: Facts, device: Device, result: StepResult) -> Finding:
    step, detail = result["step"], result["detail"]
    match result["outcome"]:
        case "passed":
            return links.host_link(device, detail) if step == "host-copy" else passed(detail)
        case "skipped":
            return skipped(detail)
        case "unsupported":
            return not_applicable(detail)
    if step == "nf4":
        return failed("stack.bitsandbytes", detail, facts.commands.reinstall_bitsandbytes())
    if result["outcome"] == "failed":
        return kernel_failure(facts.commands, detail, _REMEDY)
    code = {"vram": "gpu.unhealthy", "host-copy": "gpu.link"}.get(step, "gpu.kernel-failed")
    return failed(code, f"on {device.label}, {detail}", "ask for another machine")


def _new_faults() -> list[Finding]:
    """Memory errors are counted only once the memory is read."""
    driver = read_driver()
    if driver.nvml.state == "hung":
        return [failed("driver.unresponsive", "NVML no longer answers", health.REBOOT)]
    if not (gpus := [gpu for gpu in driver.visible if health.readings(gpu) or gpu.lost]):
        return [skipped("the driver gives no health readings")]
    faults = [finding for gpu in gpus for finding in health.faults(gpu) if finding.blocks()]
    return faults or [passed("the driver reports no new faults")]
