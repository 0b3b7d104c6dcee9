"""`fix-torch` from the command line, with real pip, small wheels and a stand-in driver."""

import io
import multiprocessing
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuready.machine.interpreter import Interpreter, read_interpreter
from gpuready.repair.transaction import Transaction
from standins.wheels import (
    TURING_TO_BLACKWELL,
    companion,
    library,
    nvidia_wheels,
    stack_wheels,
    torch_wheels,
    wheel,
)

SLOW = pytest.mark.slow
CUDA_13 = {"nvidia_cusparse_cu13-13.1", "nvidia_nvjitlink_cu13-13.1", "nvidia_nccl_cu13-2.13"}


@pytest.fixture
def fix(gpuready, machine, environment, index, warm_pip):
    torch, *nvidia = torch_wheels("2.5.1+cu121")
    index.publish(torch, at="whl/cu121")
    index.publish(*nvidia, wheel("setuptools", "80.0"))
    return lambda *flags: gpuready("fix-torch", "--json", "--python", environment.python, *flags)


@pytest.fixture
def broken(environment):
    """The snapshot of an environment whose torch is for CUDA 13, on a CUDA 12 driver."""
    return environment.install(
        *torch_wheels("2.14.1+cu130", TURING_TO_BLACKWELL, plain=True)
    ).snapshot()


@pytest.mark.parametrize("warm_pip", [True, pytest.param(False, marks=SLOW)], indirect=True)
def test_a_repair_moves_everything_is_proven_and_can_be_undone(
    fix, gpuready, environment, index, broken, small_project
):
    index.publish(companion("torchvision", "0.20.1+cu121", ["torch==2.5.1"]), at="whl/cu121")
    index.publish(*stack_wheels())
    environment.install(
        companion("torchvision", "0.29.1+cu130"), *stack_wheels(transformers="5.27.1")
    )
    before = environment.snapshot()

    result = fix("--yes")
    assert (result.code, result.json["torch"], result.json["rolled_back"]) == (
        0,
        "2.5.1+cu121",
        False,
    )
    assert "ran kernels" in result.err
    assert {
        "torchvision-0.20.1+cu121",
        "transformers-5.18.0",
        "nvidia_nccl_cu12-2.12",
    } <= environment.packages()
    assert not environment.packages() & CUDA_13
    assert not list(environment.site.glob("*/direct_url.json"))
    assert (environment.folder / "bin/torchrun").exists()
    after = gpuready("preflight", "--python", environment.python, "--only", "gpu,torch,stack")
    assert after.code == 0, after.out
    assert fix("--yes").json["action"] == "none"

    index.requests.clear()
    assert fix("--undo").json["torch"] == "2.14.1+cu130"
    assert (environment.snapshot(), index.requests) == (before, [])
    assert "no repair to undo" in fix("--undo").err


def test_a_failed_kernel_rolls_back_where_static_verification_would_not(
    fix, environment, broken, monkeypatch
):
    monkeypatch.setenv("STANDIN_KERNEL", "CUDA error: operation not supported")
    result = fix("--yes")
    assert (result.code, result.json["rolled_back"], environment.snapshot()) == (2, True, broken)
    result = fix("--yes", "--verify", "static")
    assert (result.code, "no GPU kernel was launched" in result.err) == (0, True)


def test_a_dry_run_uses_no_network_and_changes_nothing(fix, environment, index, broken):
    plan = fix("--dry-run").json
    assert (plan["action"], plan["install"], len(plan["remove"])) == (
        "reinstall",
        ["torch==2.5.1+cu121"],
        3,
    )
    assert (index.requests, environment.snapshot()) == ([], broken)


def test_planning_for_another_machine(fix, machine, broken):
    machine.no_gpu()
    assert (fix("--dry-run").code, fix("--dry-run").json["action"]) == (2, "cannot")
    assert (
        fix("--dry-run", "--for-gpu", "RTX 5090", "--for-driver", "570").json["torch"]
        == "2.8.0+cu128"
    )
    assert fix("--dry-run", "--for-gpu", "h100", "--for-driver", "580.95").json["action"] == "none"
    assert "give both" in fix("--dry-run", "--for-gpu", "H100").err
    assert fix("--yes", "--for-gpu", "RTX 4090", "--for-driver", "550").code == 0


@pytest.mark.parametrize("answer", [None, "", "n"])
def test_nothing_happens_without_consent(fix, environment, broken, monkeypatch, answer):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{answer}\n"))
    sys.stdin.isatty = lambda: answer is not None
    assert (fix().code, environment.snapshot()) == (1, broken)


def test_a_label_in_pips_own_sources_comes_first(fix, index, broken):
    index.publish(*torch_wheels("2.5.1+cu121"))
    assert fix("--yes").code == 0
    assert not any("/whl/" in path for path in index.requests)


@pytest.mark.parametrize("base", ["none", "/gone"])
def test_without_pytorchs_index_a_substitute_is_announced(fix, index, broken, monkeypatch, base):
    monkeypatch.setenv("GPUREADY_TORCH_INDEX", base if base == "none" else index.url + base)
    index.publish(*torch_wheels("2.5.1+cu124", plain=True))
    result = fix("--yes")
    assert (result.code, result.json["torch"]) == (0, "2.5.1+cu124")
    assert "2.5.1+cu124 stands in" in result.json["notes"][0]


def test_a_download_is_judged_by_its_files_not_its_name(fix, environment, index, broken):
    index.publish(torch_wheels("2.5.1+cu121", "90")[0], at="whl/cu121")
    result = fix("--yes")
    assert (result.code, environment.snapshot()) == (1, broken)
    assert "has code for capability 9.0, not 8.0" in result.json["error"]


@pytest.mark.parametrize("fault", ["corrupt", "dropped", "full"])
def test_trouble_before_the_swap_changes_nothing(
    fix, environment, index, broken, monkeypatch, fault
):
    nccl = nvidia_wheels(12)[-1]
    if fault == "corrupt":
        index.publish(nccl._replace(content=nccl.content.replace(b"nccl12", b"broken")))
    elif fault == "dropped":
        index.dropped.add(nccl.name)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    result = fix("--yes")
    assert (result.code, environment.snapshot()) == (1, broken)
    assert "nothing was changed" in result.json["error"]
    assert "Traceback" not in result.err


@pytest.mark.filterwarnings("ignore:.*use of fork")  # the other thread only serves the index
@pytest.mark.parametrize(
    "stage",
    [
        *("staging", "installing", "done", "restoring"),
        *(pytest.param(stage, marks=SLOW) for stage in ("setting-aside", "verifying", "removing")),
    ],
)
def test_the_next_run_recovers_from_a_kill(fix, gpuready, environment, broken, stage):
    def repair_until_killed():
        enter = Transaction._enter

        def enter_and_die(self, phase):
            enter(self, phase)
            if phase.value == stage:
                signal.raise_signal(signal.SIGKILL)

        Transaction._enter = enter_and_die
        if stage == "staging":
            Transaction.swap = lambda *_: signal.raise_signal(signal.SIGKILL)
        if stage in ("removing", "restoring"):
            os.environ["STANDIN_KERNEL"] = "CUDA error"
        fix("--yes")

    child = multiprocessing.get_context("fork").Process(target=repair_until_killed)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    if stage not in ("staging", "verifying", "done"):
        report = gpuready("preflight", "--quick", "--json", "--python", environment.python)
        assert "interrupted" in report.check("torch.damaged")["detail"]
    result = fix()  # recovers, and then has no terminal to ask on
    if stage == "done":
        assert (result.json["action"], fix("--undo").code) == ("none", 0)
    assert environment.snapshot() == broken


def test_mending_an_overwritten_library_touches_nothing_else(fix, environment, index):
    whole = environment.install(*torch_wheels("2.5.1+cu121")).snapshot()
    environment.install(nvidia_wheels(13)[-1])
    result = fix("--yes").json
    assert (result["install"], result["remove"]) == (
        ["nvidia-nccl-cu12==2.12"],
        ["nvidia-nccl-cu13"],
    )
    library = next(name for name in whole if name.endswith("libnccl.so.2"))
    assert environment.snapshot()[library] == whole[library]


def test_a_damaged_torch_is_reinstalled_at_its_own_version(fix, environment):
    environment.install(*torch_wheels("2.5.1+cu121"))
    (environment.site / "torch/nn.py").unlink()
    assert fix("--yes").json["install"] == ["torch==2.5.1+cu121"]
    assert (environment.site / "torch/nn.py").exists()


def test_wheels_that_others_need_stay(fix, environment, broken):
    environment.install(
        wheel("boost", "1.0", requires=["nvidia-nvjitlink-cu13"]), wheel("nvidia-cuda-nvcc", "13.0")
    )
    assert fix("--yes").json["remove"] == ["nvidia-cusparse-cu13", "nvidia-nccl-cu13"]


def test_an_extension_that_no_longer_loads_is_no_success(fix, environment, index, broken):
    def extension(name, symbol):
        source = f"void {symbol}(void); void use(void) {{ {symbol}(); }}"
        torch = (("libtorch.so", library("libtorch.so")),)
        return wheel(name, "2.8+cu13", {f"{name}/_C.so": library("_C.so", source, torch)})

    environment.install(
        extension("flash_attn", "nccl13"), extension("fine", "sparse"), extension("dead", "never")
    )
    result = fix("--yes")
    assert (result.code, result.json["broken"]) == (1, ["flash-attn"])
    assert "Repaired" not in result.err
    assert "uninstall flash-attn" in result.json["fix"]
    assert "--no-binary flash-attn flash-attn==2.8`" in result.json["fix"]


def test_trl_without_our_recipe_gets_a_torch_that_can_resume(fix, environment, broken):
    environment.install(*stack_wheels())
    assert fix("--dry-run").json["torch"] == "2.6.0+cu124"


def test_pips_constraints_hold_where_they_can(fix, environment, index, broken, monkeypatch):
    index.publish(torch_wheels("2.5.1+cu121", requires=["sympy"])[0], at="whl/cu121")
    index.publish(wheel("sympy", "1.0"), wheel("sympy", "2.0"))
    Path("pins.txt").write_text("sympy<2")
    monkeypatch.setenv("PIP_CONSTRAINT", str(Path("pins.txt").absolute()))
    assert "sympy==1.0" in fix("--yes").json["install"]


def test_the_index_that_uv_is_given_is_used(fix, index, broken, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"mirror={index.url}/default")
    Path("pip.conf").write_text(f"[global]\nindex-url = {index.url}/gone")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(Path("pip.conf").absolute()))
    monkeypatch.delenv("PIP_INDEX_URL")
    assert fix("--yes").code == 0


def test_two_repairs_cannot_run_at_once(fix, environment, broken):
    with Transaction(read_interpreter(environment.python)).locked():
        assert "another gpuready is changing" in fix("--yes").json["error"]


def test_an_interpreter_that_another_tool_owns(fix, environment, broken, monkeypatch):
    monkeypatch.setattr(Interpreter, "externally_managed", True)
    assert "PIP_BREAK_SYSTEM_PACKAGES=1" in fix("--yes").json["fix"]
    monkeypatch.setenv("PIP_BREAK_SYSTEM_PACKAGES", "1")
    assert fix("--dry-run").json["action"] == "reinstall"
    (environment.folder / "conda-meta").mkdir()
    (environment.folder / "conda-meta/pytorch-2.14.1-cuda130.json").touch()
    result = fix("--yes")
    assert (result.code, "conda remove" in result.json["fix"]) == (2, True)


@pytest.mark.parametrize("tool", ["uv", "poetry"])
def test_a_lock_file_that_would_undo_the_repair(fix, tmp_path, broken, tool):
    (tmp_path / f"{tool}.lock").write_text('[[package]]\nname = "torch"\nversion = "2.14.1"\n')
    warning = fix("--dry-run").json["notes"][-1]
    assert f"[tool.{tool}" in warning
    assert "/whl/cu121" in warning


def test_the_remedy_for_a_damaged_torch_works_without_a_gpu(fix, gpuready, machine, environment):
    machine.no_gpu()
    environment.install(*torch_wheels("2.5.1+cu121"))
    (environment.site / "torch/__init__.py").unlink()
    judge = ("preflight", "--quick", "--device", "cpu", "--only", "torch", "--json")
    report = gpuready(*judge, "--python", environment.python).json
    assert report["cause"] == "torch.damaged"
    words = shlex.split(report["next"])
    repaired = gpuready(*words[words.index("fix-torch") :], "--yes")
    assert (repaired.code, "runs on the CPU" in repaired.out) == (0, True), repaired.err
    assert gpuready(*judge, "--python", environment.python).code == 0
