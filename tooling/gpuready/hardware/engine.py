"""The parts that run the engine: its regression, its speed, and its kernels under the sanitizer."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpuready.base.process import Argument
from gpuready.engine import tiny
from gpuready.engine.build import KERNEL_CHECK
from gpuready.engine.convert import convert
from gpuready.findings import Finding, failed, not_applicable, passed, skipped
from gpuready.hardware.workspace import REPORT_IT, Workspace

# The sanitizer counts its own troubles as errors too, and the program then fails for them.
_REFUSAL = re.compile(
    r"Device not supported|Internal Sanitizer Error|Failed to initialize|injection library"
    r"|before first instrumented API call|No attachable process",
    re.IGNORECASE,
)
_IDS = " ".join(map(str, range(1, 73)))  # 64 to prefill, and 8 to decode


def regression(workspace: Workspace) -> Finding:
    flags = ["--backend", workspace.device, "--model", "tiny", *workspace.python_flag]
    output = workspace.gpuready("regress", *flags, *["--require-gpu"] * (workspace.device != "cpu"))
    if output.problem:
        return output.problem
    return (passed if output.json["verdict"] == "passed" else skipped)(output.json["summary"])


def speed(workspace: Workspace) -> Finding:
    """Generating a token reads every weight once, so the memory's bandwidth is its ceiling."""
    if problem := workspace.gpuready("build", "--backend", workspace.device).problem:
        return problem
    flags = ["--backend", workspace.device, "--model", str(workspace.model), "--quant", "q8_0"]
    output = workspace.gpuready("bench", *flags)
    if output.problem:
        return output.problem
    run, tokens = output.json["run"], output.json["decode_tok_s"]
    if run["backend"] != workspace.device:
        return failed("cuda.silent-fallback", f"the engine ran on {run['backend']}", REPORT_IT)
    read = tokens * run["dense_bytes"] / 1e9
    detail = (
        f"prefill {output.json['prefill_tok_s']:,.0f} tok/s; decode {tokens:,.0f} tok/s, which"
        f" reads {read:.0f} GB/s of weights"
    )
    checked = workspace.record.commands.get("gpu-check: gpu-check", {}).get("output", {})
    first, *_ = checked.get("devices") or [{}]
    if not (bandwidth := first.get("bandwidth")):
        fix = "run it with --only gpu-check,engine-speed"
        return skipped(f"{detail}; the record has no bandwidth to compare that with", fix)
    detail += f", {read / bandwidth:.0%} of the {bandwidth:.0f} GB/s of a copy"
    return passed(detail + "; so small a model stays in the cache" * (workspace.device == "cpu"))


def sanitizer(workspace: Workspace) -> Iterator[Finding]:
    """On each kernel alone and on one tiny mixture, since it slows a kernel tenfold or more."""
    if workspace.device == "cpu":
        yield not_applicable("the device is cpu")
        return
    homes = (os.environ.get("CUDA_HOME", "/usr/local/cuda"), workspace.folder / ".gpuready/cuda")
    path = os.pathsep.join([*os.get_exec_path(), *(os.path.join(home, "bin") for home in homes)])
    if (program := shutil.which("compute-sanitizer", path=path)) is None:
        yield skipped("compute-sanitizer is not installed", "install the CUDA toolkit")
        return
    built = workspace.gpuready("build", "--backend", "cuda")
    if built.problem:
        yield built.problem
        return
    engine, model = workspace.folder / built.json["path"], workspace.folder / "tiny.gguf"
    convert(tiny.write_tiny(workspace.folder / "tiny"), model, "q8_0")
    replay = ["replay", "--model", str(model), "--backend", "cuda", "--prompt-length", "64"]
    yield _memcheck(workspace, program, engine, [*replay, "--expert-slots", "2"])
    yield _memcheck(workspace, program, engine.with_name(KERNEL_CHECK), ["cuda"])


def _memcheck(workspace: Workspace, tool: str, program: Path, words: Sequence[str]) -> Finding:
    name, log = program.name, workspace.folder / f"{program.name}.log"
    plain = workspace.run(name, [program, *words], _IDS).finished
    if not plain.ok:
        detail = f"{name} {plain.ending} even without the sanitizer: {plain.tail()}"
        return failed("hardware.failed", detail, REPORT_IT)
    # Failed calls are the engine's to handle, such as an allocation that does not fit.
    options: list[Argument] = ["--report-api-errors", "no", "--print-limit", "5", "--log-file", log]
    done = workspace.run(f"memcheck {name}", [tool, *options, program, *words], _IDS).finished
    text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else done.stdout
    said = " ".join(line.strip("= ") for line in text.splitlines()[1:6]) or done.tail()
    counts = [int(count) for count in re.findall(r"ERROR SUMMARY: (\d+) error", text)]
    # Some releases count no errors in a program that they never started.
    has_checked = (
        counts and (done.stdout or not done.ok) and not _REFUSAL.search(text + done.stderr)
    )
    if not has_checked and "by thread" not in text:
        return skipped(f"compute-sanitizer could not check {name}, and {done.ending}: {said}")
    if any(counts) or not done.ok:
        return failed("hardware.failed", f"under memcheck, {name} {done.ending}: {said}", REPORT_IT)
    return passed(f"memcheck finds no error in {name}")
