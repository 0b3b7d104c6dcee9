"""`gpu-check` with real torch. On the CPU it runs the same code as on a GPU."""

import subprocess
from pathlib import Path

import pytest

from gpuready import workers
from standins.wheels import torch_wheels

PLANT = """
import sys, torch
sys.path.append(sys.argv[1])
from gpuready.workers import gpu_check
matmul, backward = torch.matmul, torch.Tensor.backward
def run(step):
    (message,) = gpu_check.handle({"device": "cpu", "index": 0, "steps": [step]})
    print(message["outcome"], message["detail"])
for factor in (float("nan"), 1.001):
    torch.matmul = lambda a, b: matmul(a, b) * (factor if a.dtype == torch.float32 else 1)
    run("matmul")
torch.Tensor.backward = lambda loss: backward(loss) if loss.dtype == torch.float64 else None
run("gradients")
"""


def test_every_step_runs_on_the_cpu(gpuready, torch_python):
    result = gpuready("gpu-check", "--device", "cpu", "--python", torch_python, "--json")
    steps = {c["id"]: c["status"] for c in result.json["checks"] if c["id"].startswith("gpu.")}
    assert (result.code, steps.pop("gpu.memory")) == (0, "skip")
    assert (len(steps), set(steps.values())) == (11, {"pass"})
    assert "10000 x 10000" in result.check("gpu.reduction")["detail"]


def test_nan_a_small_error_and_a_missing_gradient_each_fail(torch_python):
    tooling = Path(workers.__file__).parents[2]
    done = subprocess.run(
        [torch_python, "-c", PLANT, tooling], capture_output=True, text=True, check=True
    )
    nan, wrong, missing = done.stdout.splitlines()
    assert "NaN" in nan
    assert "off by 1.0e-03" in wrong
    assert "gradient is missing" in missing


@pytest.mark.parametrize(("sm", "code"), [(120, "torch.arch"), (80, "gpu.kernel-failed")])
def test_no_step_passes_on_a_gpu_that_cannot_run_it(
    gpuready, machine, environment, monkeypatch, sm, code
):
    machine.gpus({"sm": sm})
    monkeypatch.setenv("STANDIN_KERNEL", "crash")
    environment.install(*torch_wheels("2.5.1+cu121"))
    result = gpuready("gpu-check", "--python", environment.python, "--json")
    assert (result.code, result.raised, result.check("gpu.matmul")["status"]) == (
        2,
        {code: "fail"},
        "skip",
    )
