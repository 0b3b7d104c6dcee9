"""The CUDA regression's verdicts. Where a device is needed, the emulated build stands in for it."""

import json

import pytest

from engine.support import needs_nvcc
from gpuready.base.process import Finished
from gpuready.engine.record import Run
from gpuready.engine.runner import Result
from gpuready.engine.tiny import DENSE, write_tiny
from gpuready.machine.driver import Driver
from gpuready.machine.gpu import Answer, Gpu
from gpuready.machine.host import Host
from gpuready.regression import cuda, fixtures
from gpuready.regression.session import regress
from gpuready.telemetry.thresholds import Thresholds

NEEDS_A_DEVICE = ("cuda.init", "cuda.resident", "cuda.agreement")


@pytest.fixture(autouse=True)
def without_the_suite(request, monkeypatch):
    """These tests are of verdicts. One of them runs the whole session."""
    if "runs_what_it_can" not in request.node.name:
        monkeypatch.setattr(cuda.CudaFacts, "suite", [])
        monkeypatch.setattr(cuda, "wrong_operations", lambda _: None)
        monkeypatch.setattr(cuda, "_judge_the_rest", lambda *_: ())


@pytest.fixture
def machine(monkeypatch):
    """Whatever this machine has, the engine sees no GPU, and the checks see the one described."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def describe(capability=None, cuda_version="99.0"):
        gpus = (Gpu(0, "Stand-in", capability=capability),) if capability else ()
        answer = Answer("libcuda", "ok", version=cuda_version, gpus=gpus)
        monkeypatch.setattr(cuda.CudaFacts, "driver", Driver(answer, answer))
        monkeypatch.setattr(cuda.CudaFacts, "no_gpu", None if gpus else "there is no NVIDIA GPU")

    return describe


def by_id(findings):
    return {finding.id: finding for finding in findings}


@needs_nvcc
def test_without_a_gpu_it_runs_what_it_can_and_is_skipped(project, machine, monkeypatch):
    machine()
    report = regress(project, backend="cuda")
    assert (report.verdict, report.exit_code) == ("skipped", 0)
    assert [finding.status for finding in report.checks] == ["pass"] * 3 + ["skip"] * 3
    assert "emulated" in by_id(report.checks)["cuda.emulated"].detail
    assert all(word in report.summary for word in (*NEEDS_A_DEVICE, "no NVIDIA GPU"))
    monkeypatch.setattr(cuda.CudaFacts, "suite", [])
    required = regress(project, backend="cuda", require_gpu=True)
    assert (required.verdict, required.exit_code, required.cause) == ("failed", 2, "cuda.no-gpu")


def test_without_nvcc_it_names_the_command_that_installs_one(project, machine, monkeypatch):
    machine()
    monkeypatch.setenv("CUDACXX", "absent")
    report = regress(project, backend="cuda")
    assert (report.verdict, by_id(report.checks)["cuda.emulated"].status) == ("skipped", "pass")
    assert "pip install" in report.next_command
    assert all(words in report.summary for words in ("no nvcc", "CUDACXX", "no NVIDIA GPU"))
    required = regress(project, backend="cuda", require_gpu=True)
    assert (required.verdict, required.exit_code, required.cause) == ("failed", 2, "cuda.no-gpu")


@needs_nvcc
@pytest.mark.parametrize(
    ("cuda_version", "exit_code", "cause"),
    [("10.2", 1, "cuda.no-toolkit"), ("99.0", 2, "cuda.init-failed")],
)
def test_a_gpu_that_cannot_be_tested_is_a_failure(project, machine, cuda_version, exit_code, cause):
    machine((8, 0), cuda_version)
    report = regress(project, backend="cuda")
    assert (report.verdict, report.exit_code, report.cause) == ("failed", exit_code, cause)


def device_checks(project, model):
    facts = cuda.CudaFacts(project, Thresholds(), model, device_backend="emulated")
    return [check.judge(facts) for check in (cuda.init, cuda.resident, cuda.agreement)], facts


def test_the_checks_of_a_device_pass_a_sound_one(project, tmp_path, monkeypatch):
    # Room for the engine's copy of the weights, but not for PyTorch's, which nothing here needs.
    monkeypatch.setattr(fixtures, "read_host", lambda: Host(memory=(2 << 30) + 500_000))
    findings, facts = device_checks(project, str(write_tiny(tmp_path / "tuned", DENSE)))
    assert [finding.status for finding in findings] == ["pass"] * 3
    assert {name: len(made) for name, made in facts.comparisons.items()} == {"tiny": 5, "tuned": 1}


def test_agreement_is_skipped_if_the_named_model_went_untested(project, tmp_path, monkeypatch):
    findings, _ = device_checks(project, str(write_tiny(tmp_path, DENSE | {"hidden_act": "gelu"})))
    assert findings[-1].status == "skip"
    assert "hidden_act" in findings[-1].detail


def test_a_model_too_large_for_the_gpu_is_no_fault_of_the_engine(project, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUREADY_EMULATED_MB", "16")
    folder = write_tiny(tmp_path, DENSE | {"intermediate_size": 25_600})
    findings, _ = device_checks(project, str(folder))
    assert [finding.status for finding in findings] == ["pass", "pass", "skip"]
    assert "does not fit in the GPU's free memory" in findings[-1].detail


def test_a_kernel_that_crashes_is_not_blamed_on_the_driver(project, machine):
    machine((8, 0))
    facts = cuda.CudaFacts(project, Thresholds())
    error = {"kind": "no-backend", "cause": "misaligned", "remedy": "try compute-sanitizer"}
    finished = Finished(2, json.dumps({"schema": 1, "event": "error", **error}), "")
    facts.probe = Result(finished, Run(engine="gpuready", backend="cuda", device="Stand-in"))
    finding = cuda.init.judge(facts)
    assert (finding.code, finding.fix) == ("engine.crashed", "try compute-sanitizer")
