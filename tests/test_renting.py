"""The commands and the SkyPilot job of docs/renting.md."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpuready import tasks  # noqa: F401  # which declares the flags
from gpuready.base.commands import FLAGS_OF

REPOSITORY = Path(__file__).parent.parent
PAGE = (REPOSITORY / "docs/renting.md").read_text()
PARSE = """
import sys
def refuse(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("this test is offline")
sys.addaudithook(refuse)
import sky
task = sky.Task.from_yaml("job.yaml")
(resources,), storage = task.resources, task.storage_mounts["/results"]
print(resources.use_spot, storage.mode.value, "--resume" in task.run)
"""


def test_each_command_takes_the_flags_that_it_is_given():
    commands = re.findall(r"^ *(?:exec )?gpuready ([\w-]+)( --.*)?$", PAGE, re.MULTILINE)
    assert len(commands) > 8
    for task, rest in commands:
        assert {f.replace("-", "_") for f in re.findall(r" --([\w-]+)", rest)} <= FLAGS_OF[task]


@pytest.fixture(scope="session")
def skypilot_python():
    if given := os.environ.get("GPUREADY_TEST_SKYPILOT_PYTHON"):
        return given
    folder = REPOSITORY / ".nox/skypilot"
    if not (folder / "bin/sky").exists():
        subprocess.run([sys.executable, "-m", "virtualenv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", "skypilot==0.14.1"], check=True)
    return folder / "bin/python"


@pytest.mark.slow
def test_skypilots_own_parser_takes_the_job(skypilot_python, tmp_path):
    def parse(job):
        (tmp_path / "job.yaml").write_text(job)
        env = {"HOME": str(tmp_path), "PATH": os.defpath, "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
        command = [skypilot_python, "-c", PARSE]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    job = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]
    parsed = parse(job)
    assert parsed.stdout.endswith("True MOUNT_CACHED True\n"), parsed.stderr
    assert "use_spots" in parse(job.replace("use_spot", "use_spots")).stderr
