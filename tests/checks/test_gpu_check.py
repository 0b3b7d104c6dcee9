"""`gpu-check` with real torch. On the CPU it runs the same code as on a GPU."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpuready import workers
from gpuready.checks.gpu_check import links
from gpuready.checks.gpu_check.measure import measure_links
from gpuready.facts import Facts, Options
from gpuready.project import Project
from standins.wheels import torch_wheels

PLANT = """
import itertools, json, sys, torch
from unittest.mock import patch
sys.path.append(sys.argv[1])
from gpuready.workers import gpu_check
matmul, backward, xor = torch.matmul, torch.Tensor.backward, torch.bitwise_xor
attention = torch.nn.functional.scaled_dot_product_attention

def scaled(factor):
    return lambda a, b: matmul(a, b) * (factor if a.dtype == torch.float32 else 1)

def spoiling(function, spoil, call=None):
    calls = itertools.count()
    def spoilt(*arguments, **options):
        result = function(*arguments, **options)
        if call in (None, next(calls)):
            spoil(result)
        return result
    return spoilt

def flip(tensor):
    tensor.view(torch.uint8).view(-1)[4096] ^= 1

def flipping_under_load(a, b, out):
    if matmul(a, b, out=out).storage_offset():
        flip(out)
    return out

def wrong_backward(q, k, v, **options):
    if k.dtype == torch.float16:
        k.register_hook(lambda gradient: gradient * 1.05)
    return attention(q, k, v, **options)

faults = {
    "nan": ("matmul", torch, "matmul", scaled(float("nan"))),
    "small error": ("matmul", torch, "matmul", scaled(1.001)),
    "no gradient": ("gradients", torch.Tensor, "backward",
                    lambda loss: backward(loss) if loss.dtype == torch.float64 else None),
    "zeroed product": ("flops", torch, "matmul", spoiling(matmul, torch.Tensor.zero_)),
    "zeroed tile": ("flops", torch, "matmul", spoiling(matmul, lambda t: t[640:768, :128].zero_())),
    "bit in a repeat": ("flops", torch, "matmul", flipping_under_load),
    "bit in memory": ("vram", torch, "bitwise_xor", spoiling(xor, flip, call=3)),
    "attention": ("attention", torch.nn.functional, "scaled_dot_product_attention", wrong_backward),
    "lost copy": ("host-copy", torch.Tensor, "copy_", lambda *_, **__: None),
    "lost peer copy": ("peer-copy", torch.Tensor, "copy_", lambda *_, **__: None),
}
results = {}
for name, (step, *replacement) in faults.items():
    request = {"device": "cpu", "index": 0, "steps": [step], "count": 2, "seconds": 0}
    with patch.object(*replacement):
        (results[name],) = gpu_check.handle(request)
print(json.dumps(results))
"""


def test_every_step_runs_on_the_cpu(gpuready, torch_python):
    result = gpuready("gpu-check", "--device", "cpu", "--python", torch_python, "--json")
    steps = {c["id"]: c["status"] for c in result.json["checks"] if c["id"].startswith("gpu.")}
    assert (result.code, steps.pop("gpu.memory")) == (0, "skip")
    assert (len(steps), set(steps.values())) == (13, {"pass"})
    assert "10000 x 10000" in result.check("gpu.reduction")["detail"]
    assert "No GPU was tested" in result.json["summary"]
    assert result.json["devices"][0]["tflops"] > 0
    assert result.json["disk_write"] > 0


@pytest.fixture(scope="module")
def planted(torch_python):
    tooling = Path(workers.__file__).parents[2]
    command = [torch_python, "-c", PLANT, tooling]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("nan", "NaN"),
        ("small error", "off by 1.0e-03"),
        ("no gradient", "gradient is missing"),
        ("zeroed product", "row 0 of the timed matmul is off by 1.0e+00"),
        ("zeroed tile", "row 697 of the timed matmul"),
        ("bit in a repeat", "gave 1 of its numbers differently"),
        ("bit in memory", "1 of the words at about 48 MiB"),
        ("attention", "key gradient is off by 5.0e-02"),
        ("lost copy", "differs from what was sent"),
        ("lost peer copy", "arrived damaged"),
    ],
)
def test_a_planted_fault_is_a_wrong_result(planted, fault, words):
    assert (planted[fault]["outcome"], words in planted[fault]["detail"]) == ("wrong", True)


def test_two_processes_copy_to_each_other_and_all_reduce(torch_python, tmp_path):
    facts = Facts(Project(tmp_path), Options(python=str(torch_python), device="cpu"))
    replies = measure_links(facts, 2)
    assert links.peer_copy(facts, replies["peer-copy"]).status == "pass"
    assert "over gloo, on 2 devices" in links.all_reduce(facts, replies["all-reduce"]).detail


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_soak_ends_with_the_tool(torch_python, tmp_path, ending):
    flags = ["--device", "cpu", "--python", torch_python, "--seconds", "3600"]
    command = [sys.executable, "-m", "gpuready", "gpu-check", *flags]
    tool = subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)})
    while not any(tmp_path.glob("gpuready-*/flops-0")):
        assert tool.poll() is None
        time.sleep(0.1)
    tasks = Path(f"/proc/{tool.pid}/task").iterdir()
    children = [pid for task in tasks for pid in (task / "children").read_text().split()]
    tool.send_signal(ending)
    tool.wait(30)
    time.sleep(3)
    assert children
    for status in (Path(f"/proc/{child}/status") for child in children):
        assert not status.exists() or "zombie" in status.read_text()


@pytest.mark.parametrize("seconds", ["0", "ten", "1.5", "90000"])
def test_seconds_must_make_sense(gpuready, seconds):
    result = gpuready("gpu-check", "--seconds", seconds)
    assert (result.code, "--seconds cannot be" in result.err) == (1, True)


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
    assert result.json["recommendation"] is None
