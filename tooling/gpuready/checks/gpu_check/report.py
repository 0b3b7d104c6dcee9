"""The quick diagnosis, then the long test, and a report that a provider can act on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from gpuready.base.errors import EXIT_UNPROVEN
from gpuready.catalog.speeds import sound_card
from gpuready.checks.framework import run_checks
from gpuready.checks.gpu_check import host, readings
from gpuready.checks.gpu_check.judge import judge, wrong_results
from gpuready.checks.gpu_check.measure import STEPS, Device, Measurements, measure
from gpuready.checks.preflight import gather
from gpuready.checks.verdict import conclude
from gpuready.facts import Facts, Options
from gpuready.findings import Finding, Report, skipped_for
from gpuready.project import Project

# Not the preflight's own kernels: they would stop at the first fault, and our steps go on.
_DIAGNOSIS = ("python", "driver", "torch", "gpu.present", "gpu.visible", "gpu.health", "gpu.free")
_SECONDS = {"cuda": 30, "cpu": 1}
_THE_CARDS_FAULT = ("gpu.unhealthy", "gpu.slow", "gpu.throttled")
_MUST_BE_JUDGED = ("gpu.speed", "gpu.peer-copy", "gpu.all-reduce")
# From inside a container, only the provider can fix these.
_THE_HOSTS_FAULT = (
    "driver.fabric", "driver.library-mismatch", "driver.not-loaded", "driver.uvm",
)  # fmt: skip


def run_gpu_check(
    project: Project, python: str | None, device: str, seconds: float | None = None
) -> Report:
    facts = Facts(project, Options(python=python, device=device, only=_DIAGNOSIS, every_gpu=True))
    findings = [finding for finding in gather(facts) if finding.applies]
    measured = Measurements([])
    if cause := next((finding for finding in findings if finding.blocks()), None):
        reason = skipped_for(cause.code or cause.id)
        findings += [replace(reason, id=f"gpu.{step}", title=STEPS[step]) for step in STEPS]
    else:
        measured = measure(facts, seconds or _SECONDS[device])
        findings += judge(facts, measured) + run_checks(host.CHECKS, facts)
    report = conclude("gpu-check", facts, findings, _notes(facts, measured))
    recommendation, advice = _recommend(facts, findings, measured)
    if recommendation == "give-back":
        send = facts.commands.ours("gpu-check", "--device", device, "--markdown")
        report = replace(report, next_command=f"give it back, with the report that {send} prints")
    elif recommendation is None and not report.exit_code:
        settle = "compare the figures above with the provider's, or with another such machine's"
        report = replace(report, verdict="unproven", exit_code=EXIT_UNPROVEN, next_command=settle)
    devices = [_figures(device) for device in measured.devices]
    extra = report.extra | {"recommendation": recommendation, "devices": devices}
    return replace(report, summary=f"{report.summary} {advice}", extra=extra)


def _recommend(
    facts: Facts, findings: Sequence[Finding], measured: Measurements
) -> tuple[str | None, str]:
    blocking = {finding.code for finding in findings if finding.blocks()}
    theirs = {*_THE_CARDS_FAULT, *_THE_HOSTS_FAULT * facts.host.in_container}
    if blocking & theirs or wrong_results(measured):
        return "give-back", "Our advice: give it back."
    if blocking:
        return None, "Until that is fixed, we cannot tell whether the machine is sound."
    if not facts.on_gpu:
        return "keep", "No GPU was tested. Our advice, for a run on the CPU: keep it."
    if any(f.status == "skip" and f.applies and f.id.startswith(_MUST_BE_JUDGED) for f in findings):
        return None, "Without that, we cannot tell whether the machine is sound."
    if any(finding.status == "warn" for finding in findings):
        return "keep", "Our advice, if you can live with the warnings: keep it."
    return "keep", "Our advice: keep it."


def _notes(facts: Facts, measured: Measurements) -> list[str]:
    """What a provider needs to find the card in their own logs, and its main figures."""
    now = datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M UTC")
    driver = facts.driver.version if facts.on_gpu else None
    notes = [f"Tested at {now}" + (f", with driver {driver}" if driver else "")]
    if not measured.devices:
        return notes + [f"{gpu.label}, {gpu.uuid}" for gpu in facts.gpus]
    for device in measured.devices:
        name = f"{device.label}, {device.gpu.uuid}" if device.gpu else "The CPU"
        answers = device.reply.answers
        speeds = [a["detail"] for a in answers if a["figures"] and a["step"] != "vram"]
        notes.append(f"{name}: {'; '.join(speeds) or 'no speed was measured'}")
    return notes


def _figures(device: Device) -> dict[str, Any]:
    gpu, card = device.gpu, device.gpu and sound_card(device.gpu)
    began = device.figures.get("load_began", 0)
    shown = ("temperature", "power", "clock", "clock_reasons")
    samples = [
        {"second": round(time - began, 1)} | {k: v for k, v in sample.items() if k in shown}
        for time, sample in device.samples
        if began <= time <= device.figures.get("load_ended", 0)
    ]
    return {
        "index": gpu and gpu.index,
        "name": gpu.name if gpu else "CPU",
        "uuid": gpu and gpu.uuid,
        **{name: value for name, value in device.figures.items() if not name.startswith("load_")},
        **readings.summarize(device),
        "sound_card": card
        and {"tflops": card.tflops, "source": card.source, "bandwidth": card.bandwidth},
        "samples": samples,
    }
