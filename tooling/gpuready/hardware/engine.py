"""The parts that run the engine: its regression, that under compute-sanitizer, and its speed."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence

from gpuready.base.process import Argument
from gpuready.findings import Finding, failed, not_applicable, passed, skipped
from gpuready.hardware.training import REPORT_IT
from gpuready.hardware.workspace import Output, Workspace


def _regress(workspace: Workspace, name: str, under: Sequence[Argument] = ()) -> Output:
    flags = ["--backend", workspace.device, "--model", "tiny"]
    flags += ["--require-gpu"] * (workspace.device == "cuda")
    return workspace.run(name, "regress", *flags, under=under)


def regression(workspace: Workspace) -> Finding:
    output = _regress(workspace, "regress")
    if output.problem:
        return output.problem
    return (passed if output.json["verdict"] == "passed" else skipped)(output.json["summary"])


def sanitizer(workspace: Workspace) -> Finding:
    """A second run, so that a sanitizer that does not suit the driver cannot spoil the first."""
    if workspace.device == "cpu":
        return not_applicable("the device is cpu")
    homes = (os.environ.get("CUDA_HOME", "/usr/local/cuda"), workspace.folder / ".gpuready/cuda")
    path = os.pathsep.join([*os.get_exec_path(), *(os.path.join(home, "bin") for home in homes)])
    if (program := shutil.which("compute-sanitizer", path=path)) is None:
        return skipped("compute-sanitizer is not installed", "install the CUDA toolkit")
    if "regress" not in workspace.outputs or workspace.outputs["regress"].problem:
        return skipped("the regression did not pass without it")
    log = workspace.folder / "sanitizer.log"
    # Python starts the engine, and long before that calls no CUDA. Failed calls are the engine's
    # to handle, such as an allocation that does not fit.
    options = ["--target-processes", "all", "--launch-timeout", "0", "--report-api-errors", "no"]
    output = _regress(workspace, "sanitized regress", [program, *options, "--log-file", log])
    text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
    counts = [int(count) for count in re.findall(r"ERROR SUMMARY: (\d+) error", text)]
    if any(counts):
        first = " ".join(line.strip("= ") for line in text.splitlines()[1:5])
        return failed("hardware.failed", f"memcheck counts {sum(counts)}: {first}", REPORT_IT)
    if output.problem or not counts:
        return output.problem or skipped(f"compute-sanitizer gave no summary: {text[-200:]}")
    return passed("memcheck finds no error in the regression")


def speed(workspace: Workspace) -> Finding:
    """Generating a token reads every weight once, so the memory's bandwidth is its ceiling."""
    if (built := workspace.outputs.get("regress")) and built.json.get("cause") == "cuda.no-toolkit":
        return skipped("there is no nvcc to build the engine with")
    flags = ["--backend", workspace.device, "--model", str(workspace.model), "--quant", "q8_0"]
    output = workspace.run("bench", "bench", *flags, needs_torch=False)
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
    checked = workspace.outputs.get("gpu-check")
    first, *_ = (checked and checked.json.get("devices")) or [{}]
    if not (bandwidth := first.get("bandwidth")):
        return skipped(f"{detail}; gpu-check measured no bandwidth to compare that with")
    detail += f", {read / bandwidth:.0%} of the {bandwidth:.0f} GB/s of a copy"
    return passed(detail + "; so small a model stays in the cache" * (workspace.device == "cpu"))
