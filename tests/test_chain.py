import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from gpuready.engine.build import build
from gpuready.facts import Facts, Options
from gpuready.observe.sandbox import Sandbox
from gpuready.project import Project
from gpuready.workflow import chain
from standins.project import chat, write_lines


def statuses(result):
    return {step["name"]: step["status"] for step in result.json["steps"]}


@pytest.mark.parametrize("from_nothing", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_whole_chain_trains_and_then_skips_what_is_unchanged(
    gpuready, small_project, machine, warm_workers, share_builds, monkeypatch, from_nothing
):
    """By default the CPU engine is already built, and the CUDA session finds no compilers."""
    machine.no_gpu()
    if not from_nothing:
        share_builds(small_project.root, "references")
        build(Project(small_project.root))
        for compiler in ("CXX", "CUDACXX"):
            monkeypatch.setenv(compiler, "absent")
    write_lines(small_project.root / "raw.jsonl", map(chat, range(10)))
    small_project.set(
        data={
            "sources": ["raw.jsonl"],
            "dataset_path": "data/train.jsonl",
            "eval_path": "data/eval.jsonl",
        }
    )
    small_project.set(training={"num_train_epochs": 1, "per_device_train_batch_size": 4})
    first = gpuready("all", "--train", "--python", warm_workers, "--json")
    assert (first.code, "No GPU" in first.err) == (0, True), first.err
    assert "nox >" not in first.err
    assert statuses(first) == {
        "setup": "unchanged",
        "prepare": "passed",
        "preflight": "passed",
        "train": "passed",
        "export": "passed",
        "build": "passed" if from_nothing else "unchanged",
        "cpu_regression": "passed",
        "cuda_regression": "skipped",
        "evaluate": "passed",
    }
    assert first.json["steps"][-1]["detail"].startswith("On 2 rows, no difference")
    judged = json.loads((small_project.root / ".gpuready/regression/cpu.json").read_text())
    assert any("export" in check["detail"] for check in judged["checks"])

    monkeypatch.setattr(chain.Chain, "_regress", lambda *_: chain.Outcome("passed", "as before"))
    monkeypatch.setattr(Sandbox, "run", lambda *_, **__: pytest.fail("it was rehearsed again"))
    again = gpuready("all", "--json")
    assert [statuses(again)[name] for name in ("setup", "prepare", "build")] == ["unchanged"] * 3

    (small_project.root / "raw.jsonl").unlink()  # as when only the prepared files are copied over
    moved = gpuready("all", "--json")
    assert (moved.code, statuses(moved)["prepare"]) == (0, "skipped")

    nox = [sys.executable, "-m", "nox", "-s", "cuda_regression", "--", "--require-gpu"]
    gpuready("init")
    required = subprocess.run(nox, capture_output=True, text=True)
    assert (required.returncode, "cuda_regression aborted" in required.stderr) == (1, True)


@pytest.mark.parametrize(
    ("verdict", "status", "code"),
    [("better", "passed", 0), ("mixed", "unproven", 0), ("worse", "failed", 1)],
)
def test_a_tuned_model_that_is_worse_does_not_pass(
    small_project, monkeypatch, verdict, status, code
):
    result = SimpleNamespace(verdict=verdict, summary=verdict, describe=str)
    monkeypatch.setattr(chain, "evaluate", lambda *_: result)
    steps = chain.Chain(Project.find(), device="cpu", python=None, force=False, train=True)
    steps.facts = Facts(steps.project, Options(device="cpu"))
    assert steps._evaluate() == (status, verdict, code)


def test_the_first_failure_stops_it_with_its_exit_code(gpuready, small_project, machine):
    machine.gpus(nvml=18, libcuda=803)
    result = gpuready("all", "--json")
    assert (result.code, list(statuses(result).values())) == (2, ["failed"] + ["not run"] * 5)


def test_ctrl_c_exits_130_with_the_table(gpuready, small_project, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("gpuready.workflow.chain.set_up", interrupt)
    result = gpuready("all")
    assert (result.code, "interrupted" in result.out, "Traceback" in result.err) == (
        130,
        True,
        False,
    )


def test_a_bad_recipe_is_one_message(gpuready, small_project):
    small_project.set(lora={"rank": 8})
    result = gpuready("all")
    assert (result.code, result.err.count("error:"), "lora.rank" in result.err) == (1, 1, True)
