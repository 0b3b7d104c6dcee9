import json
import subprocess
import sys
from pathlib import Path

import pytest

from standins.project import Project

TRAINING = {
    "learning_rate": 0.01, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2,
    "save_steps": 4, "logging_steps": 1, "warmup_ratio": 0.2,
}  # fmt: skip
# The preflight has tests of its own, and takes half a minute.
WITHOUT_PROOFS = """
from gpuready.checks import config_checks, preflight
slow = (
    "torch.import", "gpu.kernel", "stack.works", "run.rehearsal", "data.batches", "run.result",
    "run.memory", "run.time", "run.checkpoints",
)
for module, name in ((preflight, "MACHINE_CHECKS"), (config_checks, "CONFIG_CHECKS")):
    setattr(module, name, tuple(c for c in getattr(module, name) if c.id not in slow))
"""
WARM = """
import sys
sys.path.append({tests!r})
from standins.warm_workers import divert
divert({python!r})
"""
MAIN = "from gpuready import cli; cli.main()"


class Tuning(Project):
    """A QLoRA project, and gpuready in a process of its own, which signals can reach."""

    def __init__(self, root, python, warm_server=None):
        super().__init__(root)
        self.python, self.output = python, root / "outputs/run"
        self.started = []
        tests = str(Path(__file__).parent.parent)
        self._warm = WARM.format(tests=tests, python=str(warm_server.python)) if warm_server else ""
        self.set(
            quantization={"load_in_4bit": True}, lora={"r": 4, "dropout": 0.1}, training=TRAINING
        )

    def command(self, task, *flags, proofs=False):
        script = self._warm + ("" if proofs else WITHOUT_PROOFS) + MAIN
        device = ["--device", "cpu"] * (task != "export")
        return [
            sys.executable,
            "-c",
            script,
            task,
            "--json",
            "--python",
            self.python,
            *device,
            *flags,
        ]

    def start(self, task, *flags, proofs=False):
        process = subprocess.Popen(
            self.command(task, *flags, proofs=proofs),
            cwd=self.root,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.started.append(process)
        return process

    def finish(self, process, code=0):
        out, err = process.communicate(timeout=400)
        assert process.returncode == code, out + err
        return json.loads(out)

    def run(self, task, *flags, code=0, proofs=False):
        return self.finish(self.start(task, *flags, proofs=proofs), code)

    def wait_for_step(self, process, step):
        next(line for line in process.stderr if line.startswith(f"step {step}/"))


@pytest.fixture(scope="session")
def tuning_at():
    return Tuning


@pytest.fixture
def tuning(tmp_path, torch_python, warm_server, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield (project := Tuning(tmp_path / "project", torch_python, warm_server))
    for process in project.started:  # which a failed test leaves training
        process.kill()
