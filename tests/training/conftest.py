import json
import subprocess
import sys

import pytest

from standins.project import Project

TRAINING = {
    "learning_rate": 0.01, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2,
    "save_steps": 4, "logging_steps": 1, "warmup_ratio": 0.2,
}  # fmt: skip
# The preflight has tests of its own, and takes half a minute.
WITHOUT_PROOFS = """
import sys
from gpuready import cli
from gpuready.checks import config_checks, preflight
slow = ("torch.import", "gpu.kernel", "stack.works", "run.rehearsal", "run.memory", "run.time")
for module, name in ((preflight, "MACHINE_CHECKS"), (config_checks, "RECIPE_CHECKS")):
    setattr(module, name, tuple(c for c in getattr(module, name) if c.id not in slow))
cli.main()
"""


class Tuning(Project):
    """A QLoRA project, and gpuready in a process of its own, which signals can reach."""

    def __init__(self, root, python):
        super().__init__(root)
        self.python, self.output = python, root / "outputs/run"
        self.set(
            quantization={"load_in_4bit": True}, lora={"r": 4, "dropout": 0.1}, training=TRAINING
        )

    def start(self, task, *flags, proofs=False):
        program = ["-m", "gpuready"] if proofs else ["-c", WITHOUT_PROOFS]
        device = ["--device", "cpu"] * (task != "export")
        command = [
            sys.executable,
            *program,
            task,
            "--json",
            "--python",
            self.python,
            *device,
            *flags,
        ]
        return subprocess.Popen(
            command, cwd=self.root, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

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
def tuning(tmp_path, torch_python):
    return Tuning(tmp_path / "project", torch_python)
