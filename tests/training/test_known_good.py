"""The stacks listed for torch 2.5.1, really installed: about 5 GB each."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

from gpuready.catalog.builds import tested_stack as stack_for

pytestmark = pytest.mark.slow


@pytest.fixture(params=[(3, 11), (3, 10)], ids=str)
def known_good_python(request, tmp_path):
    name = "python{}.{}".format(*request.param)
    if (
        not shutil.which(name)
        or subprocess.run([name, "-m", "venv", "--without-pip", tmp_path / "env"]).returncode
    ):
        pytest.skip(f"{name} is not installed")
    python = tmp_path / "env/bin/python"
    pins = [
        f"{package}=={pin}" for package, pin in stack_for(Version("2.5.1"), request.param).items()
    ]
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "torch==2.5.1", "setuptools", *pins], check=True)
    yield python
    shutil.rmtree(tmp_path / "env")


def test_it_passes_the_preflight_trains_and_resumes(known_good_python, tuning_at, tmp_path):
    whole, broken = (tuning_at(tmp_path / name, known_good_python) for name in ("whole", "broken"))
    report = whole.run("preflight", proofs=True)
    passed = {check["id"] for check in report["checks"] if check["status"] == "pass"}
    assert {"run.rehearsal", "data.batches", "run.result", "run.memory"} <= passed
    expected = whole.run("train", "--max-steps", "40")
    assert expected["eval_loss_after"] < expected["eval_loss_before"]
    assert whole.run("export", "--adapter", expected["adapter"])["error_share"] < 1e-4

    process = broken.start("train", "--max-steps", "40")
    broken.wait_for_step(process, 6)
    for worker in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
        os.kill(int(worker), signal.SIGKILL)
    broken.finish(process, code=1)
    assert not (broken.output / "adapter").exists()
    assert broken.run("train", "--resume")["eval_loss_after"] == expected["eval_loss_after"]
