"""A saved log of any engine that we know, as a report."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from gpuready.base.console import plural, size
from gpuready.engine import events
from gpuready.engine.record import Run, Stage, fastest
from gpuready.findings import Place, Report, failed, passed
from gpuready.telemetry import colibri, llamacpp

_PARSERS = (events, colibri, llamacpp)


def parse_any(stdout: str, stderr: str = "") -> Run:
    names = ", ".join(parser.NAME for parser in _PARSERS)
    run = Run(engine="unknown", problems=(f"this is not the output of a run of {names}",))
    if parser := next((p for p in _PARSERS if p.recognises(stdout, stderr)), None):
        run = parser.parse(stdout, stderr)
    if run.problems and not run.stage and stderr.strip():
        last_words = f"its last words are: {stderr.strip().splitlines()[-1][:200]}"
        return msgspec.structs.replace(run, problems=(run.problems[0], last_words))
    return run


def read_log(path: Path) -> Run:
    """A file named X.stdout or X.stderr is read together with its twin."""
    files = [path]
    if path.suffix in (".stdout", ".stderr"):
        files = [path.with_suffix(".stdout"), path.with_suffix(".stderr")]
    texts = [file.read_bytes() if file == path or file.exists() else b"" for file in files]
    return parse_any(*(text.decode(errors="replace").replace("\r\n", "\n") for text in texts))


def summarise(path: Path) -> Report:
    run = read_log(path)
    problems = run.problems or (() if run.stage else ("it times no prefill and no decode",))
    finding = passed(f"a whole run of {run.engine}")
    if problems:
        remedy = "run the engine again, and save all of its stdout and stderr"
        finding = failed("engine.garbled", "; ".join(problems[:3]), remedy, [Place.of(path)])
    return Report(
        title="telemetry",
        verdict="failed" if problems else "parsed",
        exit_code=int(bool(problems)),
        summary=f"{path.name} is {'not ' if problems else ''}a whole log",
        checks=(replace(finding, id="engine.telemetry", title="The log parses to its end"),),
        cause=finding.code,
        notes=tuple(describe(run)),
        extra={"run": msgspec.to_builtins(run)},
    )


def describe(run: Run) -> Iterator[str]:
    threads = run.threads and plural(run.threads, "thread")
    kernels = None if run.kernels == run.backend else run.kernels
    facts = (run.engine, run.backend, kernels, run.device, threads)
    yield "Engine: " + ", ".join(fact for fact in facts if fact)
    for name, stages in (("Prefill", run.prefills), ("Decode", run.decodes)):
        if stage := fastest(stages):
            best = f" (the best of {len(stages)})" if len(stages) > 1 else ""
            yield f"{name}: {plural(stage.tokens, 'token')} at {stage.tok_s:,.1f} tok/s{best}"
    if run.stage:
        yield from describe_stage(run.stage)
    if run.matches:
        yield "Teacher forcing: {} of {} positions match the reference".format(*run.matches)
    if run.resident_tensors is not None:
        yield f"In VRAM: {plural(run.resident_tensors, 'tensor')}, {size(run.resident_bytes or 0)}"
    if run.peak_memory_bytes:
        yield f"Peak memory: {size(run.peak_memory_bytes)}"


def describe_stage(stage: Stage) -> Iterator[str]:
    if stage.latency_ms:
        yield "Latency: " + ", ".join(f"{key} {ms:.3g} ms" for key, ms in stage.latency_ms.items())
    if (total := sum(stage.profile.values())) > 0:
        shares = sorted(stage.profile.items(), key=lambda item: -item[1])
        yield "Time: " + ", ".join(f"{k.replace('_', ' ')} {s / total:.0%}" for k, s in shares if s)
    if stage.hit_rate is not None:
        read = f", {size(stage.expert_bytes_read)} read" if stage.expert_bytes_read else ""
        yield f"Expert cache: {stage.hit_rate:.1%} hits{read}"
