"""`nox -s hardware`. Only the slow test runs its commands; the others plant what they print."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpuready as package
from gpuready.base.process import Finished
from gpuready.hardware import session, training
from gpuready.hardware.shapes import STEPS
from gpuready.hardware.workspace import Output, Workspace
from gpuready.project import Project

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


def test_memory_that_was_not_measured_has_not_passed():
    assert training.judge_memory(PREDICTED, {"peak_gpu_bytes": 0}, None).status == "skip"


@pytest.mark.parametrize(("paged", "status"), [(100 * MIB, "pass"), (0, "fail")])
def test_a_paged_optimizer_must_have_paged_state(paged, status):
    assert training.judge_paging({"paged_bytes": paged}).status == status


@pytest.fixture
def printed(monkeypatch):
    """By task, the exit code and the JSON that our commands give in place of running."""
    planted = {
        "gpu-check": (0, {"summary": "sound", "devices": [{"bandwidth": 2000}]}),
        "preflight": (1, {"cause": "stack.missing", "summary": "not installed: peft"}),
        "regress": (0, {"verdict": "passed", "summary": "7 checks passed"}),
        "build": (0, {"path": "engine"}),
        "bench": (0, {"run": {"backend": "cpu", "dense_bytes": 10**9}, "decode_tok_s": 500,
                      "prefill_tok_s": 9000}),
    }  # fmt: skip

    def echo(workspace, task, *_):
        code, fields = planted[task]
        return workspace.run(task, ["sh", "-c", f'echo "$0"; exit {code}', json.dumps(fields)])

    monkeypatch.setattr(Workspace, "gpuready", echo)
    return planted


@pytest.fixture
def hardware(gpuready, tmp_path):
    def run(*flags, device="cpu"):
        result = gpuready("hardware", "--device", device, "--out", tmp_path, "--json", *flags)
        return result, json.loads((tmp_path / f"{device}.json").read_text())

    return run


def statuses(report):
    return {check["id"].removeprefix("hardware."): check["status"] for check in report["checks"]}


def test_a_part_that_fails_or_lacks_a_package_does_not_stop_the_rest(hardware, printed, tmp_path):
    printed |= {"gpu-check": (139, {}), "bench": (0, {"run": {}})}
    result, record = hardware()
    assert (result.code, result.json["cause"]) == (1, "hardware.failed")
    parts = ("gpu-check", "lora", "script", "regression", "engine-speed")
    assert [statuses(record)[part] for part in parts] == ["fail", "skip", "skip", "pass", "error"]
    assert record == result.json
    assert "| hardware.regression | pass |" in (tmp_path / "cpu.md").read_text()


@pytest.mark.parametrize(
    ("given", "shown"),
    [("gpuready fix-torch --python p --config lora.yaml", "gpuready fix-torch --python p"),
     ("gpuready fix-torch", "gpuready fix-torch --python {python}"),
     ("conda create -p {state}/hardware/scratch/.gpuready/cuda", "conda create -p {state}/cuda")],
)  # fmt: skip
def test_a_remedy_does_not_name_the_scratch_project(hardware, printed, given, shown):
    names = {"state": Project.find().state_folder, "python": sys.executable}
    printed["preflight"] = (1, {"error": "it is broken", "fix": given.format(**names)})
    result, _ = hardware("--only", "lora", "--python", sys.executable)
    assert result.check("hardware.lora")["fix"] == shown.format(**names)


def test_separate_calls_add_up_and_what_has_not_run_has_not_passed(hardware, printed):
    hardware("--only", "gpu-check")
    result, record = hardware("--only", "engine-speed")
    assert (result.json["verdict"], record["verdict"]) == ("passed", "skipped")
    assert "25% of the 2000 GB/s" in result.check("hardware.engine-speed")["detail"]
    ran = {"gpu-check": "pass", "engine-speed": "pass"}
    assert statuses(record) == dict.fromkeys(session.PARTS, "skip") | ran


def test_a_part_that_is_cut_off_loses_its_earlier_pass(hardware, printed, monkeypatch):
    hardware("--only", "gpu-check,engine-speed")
    echo = Workspace.gpuready

    def cut_off(workspace, task, *flags):
        if task == "bench":
            raise KeyboardInterrupt
        return echo(workspace, task, *flags)

    monkeypatch.setattr(Workspace, "gpuready", cut_off)
    _, record = hardware("--only", "engine-speed")
    assert (statuses(record)["gpu-check"], statuses(record)["engine-speed"]) == ("pass", "skip")
    assert [*record["commands"]] == ["gpu-check: gpu-check", "engine-speed: build"]


@pytest.mark.parametrize("change", [lambda text: text[:50], lambda text: text.replace("A", "B")])
def test_a_damaged_record_or_another_machines_is_set_aside(
    hardware, printed, tmp_path, monkeypatch, change
):
    monkeypatch.setattr(session.system, "processor_name", lambda: "A")
    hardware("--only", "gpu-check")
    (tmp_path / "cpu.json").write_text(earlier := change((tmp_path / "cpu.json").read_text()))
    _, record = hardware("--only", "regression")
    assert statuses(record)["gpu-check"] == "skip"
    assert [file.read_text() for file in tmp_path.glob("cpu-*.json")] == [earlier]


@pytest.mark.parametrize("part", ["fp16", "sanitizer"])
def test_a_part_that_needs_a_gpu_does_not_pass_on_the_cpu(hardware, part):
    assert hardware("--only", part)[0].json["verdict"] == "skipped"


def test_a_part_on_two_gpus_judges_what_only_a_gpu_measures(hardware, machine, monkeypatch):
    """The driver is the stand-in, and the commands only leave what the real ones would."""
    machine.gpus({}, {})
    monkeypatch.setattr(Workspace, "model", Path("model"))
    commands, recipes = [], {}

    def run(workspace, name, command):
        commands.append(" ".join(command))
        part = Path(command[command.index("--config") + 1]).stem
        recipes[part] = json.loads((workspace.folder / f"{part}.yaml").read_text())
        (output := workspace.folder / "outputs" / part).mkdir(parents=True, exist_ok=True)
        losses = [[step, 9 - step / 4] for step in range(1, STEPS + 1)]
        summary = {"losses": losses, "precision": "bfloat16", "step_seconds": 1}
        summary |= {"peak_gpu_bytes": 4100 * MIB, "paged_bytes": 100 * MIB}
        (output / "summary.json").write_text(json.dumps(summary))
        return Output(Finished(0, "", ""), PREDICTED | {"summary": "ready"})

    monkeypatch.setattr(Workspace, "run", run)
    monkeypatch.setattr(training, "find_checkpoints", lambda _: {4: None})
    result, _ = hardware("--only", "qlora,sharded", device="cuda")
    assert [check["status"] for check in result.json["checks"]] == ["pass"] * 9
    assert ["--nproc-per-node 2" in command for command in commands] == [False] * 3 + [True] * 3
    assert recipes["sharded"]["training"]["sharding"] == "fsdp"
    assert recipes["qlora"]["lora"]["r"] * 1536 >= 100_000  # the least that bitsandbytes pages


def test_an_unknown_part_is_refused(gpuready):
    result = gpuready("hardware", "--only", "lora,fp61")
    assert (result.code, "fp16" in result.err) == (1, True)


@pytest.mark.parametrize(
    ("code", "fields"),
    [(3, {"summary": "unproven", "cause": None}), (1, {"error": "no", "code": "cuda.no-toolkit"})],
)
def test_what_could_not_be_judged_is_a_skip(code, fields):
    assert Output(Finished(code, "", ""), fields).problem.status == "skip"


@pytest.mark.parametrize(
    ("log", "plain", "sanitized", "status"),
    [
        ("ERROR SUMMARY: 0 errors", 0, 0, "pass"),
        ("ERROR SUMMARY: 0 errors", 1, 0, "fail"),
        ("ERROR SUMMARY: 0 errors", 0, 1, "fail"),
        ("ERROR SUMMARY: 0 errors", 0, "never", "skip"),
        ("", 0, 255, "skip"),
        ("Error: Device not supported. Please refer to\nERROR SUMMARY: 2 errors", 0, 2, "skip"),
        ("Invalid __global__ read of size 4\nby thread (0,0,0)\nERROR SUMMARY: 2 errors", 0, 0,
         "fail"),
    ],
)  # fmt: skip
def test_a_sanitizer_that_refuses_the_device_is_a_skip(
    hardware, printed, machine, log, plain, sanitized, status
):
    scripts = dict.fromkeys(("engine", "check-kernels"), f"exit {plain}")
    scripts["compute-sanitizer"] = (
        f'while [ "$1" != --log-file ]; do shift; done; echo "{log}" > "$2"; '
    ) + ("exit 0" if sanitized == "never" else f"echo ran; exit {sanitized}")
    for name, script in scripts.items():
        (machine.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (machine.folder / name).chmod(0o755)
    printed["build"] = (0, {"path": str(machine.folder / "engine")})
    result, _ = hardware("--only", "sanitizer", device="cuda")
    assert [check["status"] for check in result.json["checks"]] == [status] * 2


ASK = """
import sys
from gpuready.base import process
for python in sys.argv[1:]:
    print(process.run([python, "-c", "import carried"], cwd="/").ok)
"""


def test_only_our_own_python_keeps_the_path_that_gpuready_came_by(tmp_path, environment):
    """As after `pip install --target site`."""
    shutil.copytree(Path(package.__file__).parent / "base", tmp_path / "site/gpuready/base")
    for name in ("gpuready/__init__.py", "carried.py"):
        (tmp_path / "site" / name).touch()
    pythons = [sys.executable, Path(sys.executable).with_name("python3"), environment.python]

    def found():
        env = os.environ | {"PYTHONPATH": "site"}
        command = [sys.executable, "-c", ASK, *pythons]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).split()

    assert found() == ["True", "True", "False"]
    shutil.rmtree(tmp_path / "site/gpuready")
    assert found() == ["False"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("part", ["lora", "qlora", "script", "sharded"])
def test_a_part_trains_on_the_cpu(torch_python, tmp_path, part):
    (tmp_path / "noxfile.py").write_text("from gpuready import sessions; sessions.register()")
    flags = ["--device", "cpu", "--python", torch_python, "--only", part]
    subprocess.run([sys.executable, "-m", "nox", "-s", "hardware", "--", *flags], cwd=tmp_path)
    record = json.loads((tmp_path / ".gpuready/hardware/cpu.json").read_text())
    own = [check for check in record["checks"] if check["id"] == f"hardware.{part}"]
    assert [check["status"] for check in own[:2]] == ["pass", "pass"], own
    assert "memory predicted and measured" in own[2]["detail"]
