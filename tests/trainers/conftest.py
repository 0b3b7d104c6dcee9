import os
import subprocess
import sys
from pathlib import Path

import pytest

from standins.trainers import TrainerProject

REPOSITORY = Path(__file__).parents[2]
# Installed without their requirements, most of which need CUDA or serve a web interface.
REAL = {
    "axolotl": (
        "axolotl==0.19.0 axolotl-contribs-lgpl==0.0.7 axolotl-contribs-mit==0.0.6"
        " bitsandbytes==0.50.2 triton==3.9.0",
        "torch accelerate datasets peft tokenizers transformers trl huggingface-hub kernels"
        " sentencepiece pydantic addict fire pyyaml requests wandb einops colorama numba numpy"
        " typer evaluate scipy art python-dotenv zstandard fastcore schedulefree posthog"
        " mistral-common torchao packaging",
    ),
    "llamafactory": (
        "llamafactory==0.9.5",
        "torch accelerate av datasets einops fastapi fire matplotlib numpy omegaconf packaging"
        " pandas peft protobuf pydantic pyyaml safetensors scipy sentencepiece sse-starlette"
        " tiktoken torchdata transformers trl tyro uvicorn",
    ),
}


def install(name, folder, torch_python):
    """With the torch that the other tests use, and the versions that the trainer declares."""
    from gpuready.machine.environment import Environment
    from gpuready.machine.interpreter import read_interpreter

    python, (alone, needed) = folder / "bin/python", REAL[name]
    subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
    pip = [python, "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, "--no-deps", *alone.split()], check=True)
    declared = Environment(read_interpreter(python)).packages.requirements(name)
    wanted = [f"{item.name}{item.specifier}" for item in declared if item.name in needed.split()]
    torch = Environment(read_interpreter(torch_python)).packages["torch"].version
    subprocess.run([*pip, f"torch=={torch}", *wanted], check=True)
    if name == "llamafactory":  # it always imports torchaudio, whose wheel links against CUDA
        (next(folder.glob("lib/python*/site-packages")) / "torchaudio.py").touch()
    (folder / ".installed").touch()


@pytest.fixture(scope="session")
def trainer_python(torch_python):
    """The interpreter of a real trainer. Installing one takes minutes, so it is kept."""

    def python(name):
        if given := os.environ.get(f"GPUREADY_TEST_{name.upper()}_PYTHON"):
            return Path(given)
        if name == "trl":
            return torch_python
        folder = REPOSITORY / ".nox/trainers" / name
        if not (folder / ".installed").exists():
            install(name, folder, torch_python)
        return folder / "bin/python"

    return python


@pytest.fixture
def config(small_project, gpuready, environment, monkeypatch):
    """`config("trl", key=value)` writes a config that works, but for those changes."""
    for variable in ("FORCE_TORCHRUN", "ALLOW_EXTRA_ARGS", "DISABLE_VERSION_CHECK"):
        monkeypatch.delenv(variable, raising=False)
    return lambda trainer, **changes: TrainerProject(
        small_project, gpuready, environment.python, trainer, changes
    )
