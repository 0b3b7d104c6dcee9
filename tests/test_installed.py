"""gpuready as most people get it: installed, and used in a project of their own."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.installed

REPOSITORY = Path(__file__).parent.parent


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_in_another_project(tmp_path, torch_python, source):
    venv.create(tmp_path / "env")
    programs, project = tmp_path / "env/bin", tmp_path / "mön projet"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    requirement = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        subprocess.run(
            [*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, REPOSITORY], check=True
        )
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run(
        [*pip, "--python", programs / "python", "install", "--no-compile", requirement], check=True
    )
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))
    for name in ("tooling", "training", "engine"):
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text("raise RuntimeError('not for gpuready')")

    def run(program, *arguments):
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        env["CFLAGS"] = "-O0 -w"  # this engine is never run
        done = subprocess.run(
            [programs / program, *arguments], cwd=project, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def preflight(program, *flags):
        report = json.loads(
            run(program, "preflight", "--json", "--device", "cpu", "--python", torch_python, *flags)
        )
        return {check["id"] for check in report["checks"] if check["status"] == "pass"}

    assert "stack.versions" in preflight("gpuready", "--quick")
    run("gpuready", "init")
    assert json.loads(run("invoke", "prepare", "--json"))["read"] == 120
    assert {"data.tokens", "corpus.agreement"} <= preflight("invoke", "--only", "data,corpus")
    engine = Path(json.loads(run("gpuready", "build", "--json"))["path"])
    assert engine.is_relative_to(project / ".gpuready")
    assert "cuda_regression" in run("nox", "--list")
