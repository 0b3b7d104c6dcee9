import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

from gpuready.base import process
from gpuready.base.errors import UserError
from gpuready.engine.tiny import DENSE, write_tiny
from gpuready.findings.codes import CODES
from gpuready.machine.host import Host
from gpuready.machine.interpreter import read_interpreter
from gpuready.regression import baseline, fixtures, interface, native, references
from gpuready.regression.session import regress

CPU_CHECKS = ["telemetry", "oracle", "determinism", "sampling", "cache", "interface", "profile"]
CPU_CHECKS += ["throughput", "disk-wait"]


@pytest.fixture(autouse=True)
def without_the_suite(request, warm_workers, monkeypatch):
    """These tests are of the session's verdicts. One of them runs all of it."""
    if "passes_a_sound_engine" not in request.node.name:
        monkeypatch.setattr(native.Native, "_suite", [])
        monkeypatch.setattr(native, "wrong_operations", lambda *_: None)
        monkeypatch.setattr(native, "_DRAWS", {})
        monkeypatch.setattr(interface, "claims", lambda _: ())
    monkeypatch.setattr(baseline, "_TINY_SECONDS", 0)  # one round


def statuses(report):
    return [(finding.id, finding.status) for finding in report.checks]


def test_the_task_passes_a_sound_engine_and_writes_every_form(command, torch_python, tmp_path):
    files = ["--junit", str(tmp_path / "r.xml"), "--html", str(tmp_path / "r.html")]
    finished = command("regress", "--python", str(torch_python), "--json", *files)
    report = json.loads(finished.out)
    assert (finished.code, report["verdict"]) == (0, "passed"), report["checks"]
    expected = {f"engine.{name}": "pass" for name in CPU_CHECKS} | {"engine.baseline": "skip"}
    assert {check["id"]: check["status"] for check in report["checks"]} == expected
    assert all(check["title"] for check in report["checks"])
    assert "not checked: engine.baseline" in report["summary"]
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("skipped"), suite.get("failures")) == ("10", "1", "0")
    page = (tmp_path / "r.html").read_text()
    assert all(part in page for part in ("dense matmul", "KL divergence by", "Decode speed by"))


def test_a_run_that_ends_in_an_error_leaves_no_earlier_result(command, tmp_path, monkeypatch):
    for file in (junit := tmp_path / "r.xml", page := tmp_path / "r.html"):
        file.write_text("passed")
    monkeypatch.setenv("CC", "absent")
    assert "needs absent" in command("regress", "--junit", junit, "--html", page).err
    assert not list(tmp_path.iterdir())


def test_two_callers_share_one_computation_by_pytorch(project, torch_python, tmp_path, capfd):
    fixture = fixtures.open_fixture(project, str(write_tiny(tmp_path, DENSE)))
    interpreter = read_interpreter(torch_python)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: references.references([fixture], interpreter), "ab"))
    assert capfd.readouterr().err.count("Computing PyTorch's logits") == 1


@pytest.mark.slow
def test_two_runs_at_once_share_one_computation_by_pytorch(project, torch_python, tmp_path):
    folder = write_tiny(tmp_path, DENSE)
    arguments = [sys.executable, "-m", "gpuready", "regress", "--python", torch_python]
    arguments += ["--model", folder]
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: process.run(arguments, cwd=project.root), "ab"))
    assert [run.returncode for run in runs] == [0, 0]
    assert sum(f"Computing PyTorch's logits for {folder.name}" in run.stderr for run in runs) == 1


def test_a_second_run_asks_pytorch_nothing(project, torch_python, monkeypatch):
    regress(project, backend="cpu", python=torch_python)
    monkeypatch.delattr(references, "_compute")
    assert regress(project, backend="cpu", python=torch_python).verdict == "passed"


def test_a_named_model_is_judged_as_well(project, torch_python, tmp_path):
    folder = write_tiny(tmp_path / "tuned", DENSE | {"model_type": "qwen2"})
    report = regress(project, backend="cpu", python=torch_python, model=str(folder))
    assert report.verdict == "passed"
    assert statuses(report).count(("engine.oracle", "pass")) == 2
    assert [model["name"] for model in report.extra["models"]] == ["tiny", "tuned"]


@pytest.mark.parametrize(
    ("config", "memory", "words"),
    [({"model_type": "gemma2"}, 1 << 40, "architecture 'gemma2'"), ({}, 1 << 30, "too large")],
)
def test_a_model_that_cannot_be_judged_skips_and_never_passes(
    project, torch_python, tmp_path, monkeypatch, config, memory, words
):
    monkeypatch.setattr(fixtures, "read_host", lambda: Host(memory=memory))
    folder = write_tiny(tmp_path, DENSE | config)
    report = regress(project, backend="cpu", python=torch_python, model=str(folder))
    assert (report.verdict, report.exit_code) == ("skipped", 0)
    assert words in report.summary


def test_a_floor_from_the_environment_can_fail_it(project, torch_python, monkeypatch):
    monkeypatch.setenv("COLI_TINY_TOK_S_FLOOR", "1e9")
    report = regress(project, backend="cpu", python=torch_python)
    assert (report.exit_code, report.cause) == (1, "engine.too-slow")
    assert report.cause in CODES


def test_a_saved_baseline_is_used_by_later_runs(project, torch_python):
    try:
        saved = regress(project, backend="cpu", python=torch_python, save_baseline=True)
        later = regress(project, backend="cpu", python=torch_python)
    finally:
        shutil.rmtree(project.state("baseline"))
    assert "Baseline: saved" in saved.notes
    assert "against the saved baseline: decode" in later.checks[-1].detail


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "cpu", "require_gpu": True},
        {"backend": "cuda", "engine": "llama-bench"},
        {"backend": "cpu", "against": "--no-such-revision"},
        {"backend": "cpu", "model": "./absent"},
    ],
)
def test_mistakes_are_errors_not_skips(project, torch_python, options):
    with pytest.raises(UserError):
        regress(project, python=torch_python, **options)
