"""`nox -s hardware`. Only the slow test runs its commands; the others plant what they print."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuready.base.process import Finished
from gpuready.hardware import engine, training
from gpuready.hardware.workspace import STEPS, Output, Workspace

MIB = 2**20
PREDICTED = {
    "memory": {"total": 5000 * MIB, "overhead": 1000 * MIB},
    "estimate": {"seconds": 16, "range": [8, 32]},
}


@pytest.mark.parametrize(
    ("tensors", "on_device", "status"),
    [(4100, 4900, "pass"), (4100, None, "pass"), (4100, 5200, "warn"), (3000, 3900, "warn"),
     (4800, 4900, "fail")],
)  # fmt: skip
def test_only_needing_more_tensors_than_predicted_fails(tensors, on_device, status):
    summary = {"peak_gpu_bytes": tensors * MIB}
    finding = training.judge_memory(PREDICTED, summary, on_device and on_device * MIB)
    assert (finding.status, finding.code in (None, "hardware.mispredicted")) == (status, True)


@pytest.mark.parametrize(
    ("preflight", "seconds", "status"),
    [
        (PREDICTED, 1.5, "pass"),
        (PREDICTED, 2.5, "warn"),
        (PREDICTED, None, "skip"),
        ({}, 1, "skip"),
    ],
)
def test_time_passes_only_within_a_prediction(preflight, seconds, status):
    assert training.judge_time(preflight, {"step_seconds": seconds}, 512).status == status


@pytest.mark.parametrize(
    ("steps", "last", "resumed_from", "status"),
    [(range(1, STEPS + 1), 1, 5, "pass"), (range(6, STEPS + 1), 1, 5, "fail"),
     (range(1, STEPS + 1), float("nan"), 5, "fail"), (range(1, STEPS + 1), 1, STEPS, "skip")],
)  # fmt: skip
def test_a_resumed_run_has_every_step_once_and_learns(steps, last, resumed_from, status):
    losses = [[step, last if step == STEPS else 8] for step in steps]
    summary = {"losses": losses, "precision": "bfloat16"}
    assert training.judge_run("LoRA", summary, resumed_from).status == status


@pytest.mark.parametrize(
    ("log", "status"),
    [("========= ERROR SUMMARY: 0 errors", "pass"), ("", "skip"),
     ("=========\n========= Invalid __global__ read\n========= ERROR SUMMARY: 2 errors", "fail")],
)  # fmt: skip
def test_the_sanitizers_log_decides(tmp_path, monkeypatch, log, status):
    program = tmp_path / "compute-sanitizer"
    program.write_text(
        '#!/bin/sh\nwhile [ "$1" != --log-file ]; do shift; done\n'
        f'echo "{log}" > "$2"; echo \'{{"verdict": "passed"}}\''
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    plain = Output(Finished(0, "", ""), {"verdict": "passed"})
    workspace = Workspace(tmp_path, Path(sys.executable), "cuda", {"regress": plain})
    assert engine.sanitizer(workspace).status == status


def test_a_part_that_fails_or_lacks_a_package_does_not_stop_the_rest(
    gpuready, tmp_path, monkeypatch
):
    printed = {
        "gpu-check": (-11, {}),
        "preflight": (1, {"cause": "stack.missing", "summary": "not installed: peft"}),
        "regress": (0, {"verdict": "passed", "summary": "7 checks passed"}),
        "bench": (0, {"run": {}}),
    }

    def run(workspace, name, task, *_, **__):
        code, fields = printed[task]
        return workspace.outputs.setdefault(name, Output(Finished(code, "", "oh"), fields))

    monkeypatch.setattr(Workspace, "run", run)
    result = gpuready("hardware", "--device", "cpu", "--out", tmp_path / "out", "--json")
    statuses = {c["id"].removeprefix("hardware."): c["status"] for c in result.json["checks"]}
    assert (result.code, result.json["cause"]) == (1, "hardware.failed")
    parts = ("gpu-check", "preflight", "qlora", "regression", "engine-speed")
    assert [statuses[part] for part in parts] == ["fail", "skip", "skip", "pass", "error"]
    assert json.loads((tmp_path / "out/cpu.json").read_text()) == result.json
    assert "| hardware.regression | pass |" in (tmp_path / "out/cpu.md").read_text()


# The session starts torch dozens of times, so its commands get their workers from the warm server.
NOXFILE = """
from gpuready import sessions
from gpuready.hardware.workspace import Workspace

def run(workspace, *arguments, module=("gpuready",), cold=Workspace.run, **options):
    (workspace.folder / "warmly.py").write_text({warmly!r})
    return cold(workspace, *arguments, module=("warmly", *module), **options)

Workspace.run = run
sessions.register()
"""
WARMLY = """
import runpy, sys
sys.path.append({tests!r})
from standins.warm_workers import divert
divert({python!r})
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.slow
def test_the_whole_session_on_the_cpu(torch_python, warm_server, tmp_path):
    warmly = WARMLY.format(tests=str(Path(__file__).parents[1]), python=str(warm_server.python))
    (tmp_path / "noxfile.py").write_text(NOXFILE.format(warmly=warmly))
    nox = [sys.executable, "-m", "nox", "-s", "hardware"]
    subprocess.run([*nox, "--", "--device", "cpu", "--python", torch_python], cwd=tmp_path)
    record = json.loads((tmp_path / ".gpuready/hardware/cpu.json").read_text())
    assert record["verdict"] == "passed", record["summary"]
    assert record["commands"]["kill qlora"]["exit_code"] == -9
