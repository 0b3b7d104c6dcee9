"""The python, torch and stack checks, on small wheels with real shared libraries."""

import os
import subprocess
import sys

import pytest
from packaging.version import Version

from gpuready.catalog import builds
from standins.wheels import (
    TURING_TO_BLACKWELL,
    bitsandbytes,
    companion,
    library,
    nvidia_wheels,
    stack_wheels,
    torch_wheels,
    wheel,
)

KNOWN_GOOD = "2.5.1+cu121"
CUDNN = wheel("nvidia-cudnn-cu12", "9.1", {"nvidia/cudnn/lib/libcudnn_ops.so.9": "its own"})


@pytest.fixture
def preflight(gpuready, machine, environment):
    def run(*wheels, only="python,gpu,driver,torch", quick=True):
        environment.install(*wheels)
        flags = ["--quick"] * quick + ["--only", only, "--python", environment.python]
        return gpuready("preflight", "--json", *flags)

    return run


@pytest.mark.parametrize(
    ("build", "targets", "sm", "cuda", "raised"),
    [
        (KNOWN_GOOD, "80 86 90", 89, "12.4", {}),
        (KNOWN_GOOD, "60 70", 61, "12.0", {}),
        (KNOWN_GOOD, "80", 80, "13.3", {}),
        ("9.1.0+cu150", "150 160", 161, "15.0", {}),
        ("9.1.0+cu150", "80", 80, "14.9", {"torch.driver-too-old": "fail"}),
        ("2.14.1+cu130", TURING_TO_BLACKWELL, 60, "12.7", {"torch.driver-too-old": "fail"}),
        ("2.14.1+cu130", TURING_TO_BLACKWELL, 70, "13.0", {"torch.arch": "fail"}),
        (KNOWN_GOOD, "86 90", 80, "12.4", {"torch.arch": "fail"}),
        (KNOWN_GOOD, "70 90", 89, "12.4", {"torch.arch": "fail"}),  # one kernel in ten has 8.9
        (KNOWN_GOOD, "100a", 103, "12.4", {"torch.arch": "fail"}),
        (KNOWN_GOOD, "80 90ptx", 120, "12.8", {"torch.arch": "warn"}),
        (KNOWN_GOOD, "70 80ptx", 90, "12.0", {"torch.arch": "fail"}),
        ("2.13.0+cpu", "", 80, "12.4", {"torch.cpu-build": "fail"}),
    ],
)
def test_a_build_is_judged_from_its_files(preflight, machine, build, targets, sm, cuda, raised):
    machine.gpus({"sm": sm}, cuda=cuda)
    assert preflight(*torch_wheels(build, targets, plain=True)).raised == raised


def test_a_mismatch_gives_both_numbers_and_a_command_for_this_interpreter(preflight, environment):
    result = preflight(*torch_wheels("2.14.1+cu130"))
    finding = result.check("torch.driver-too-old")
    assert all(number in finding["detail"] for number in ("13.0", "580", "550.54.14"))
    assert finding["fix"].endswith("fix-torch --python 'an env/bin/python'")
    assert result.check("torch.arch")["detail"] == "follows from torch.driver-too-old"


def test_a_rocm_build_is_named(preflight):
    assert (
        "ROCm"
        in preflight(*torch_wheels("2.5.1+rocm6.2", hip="6.2")).check("torch.cpu-build")["detail"]
    )


@pytest.mark.parametrize("targets", ["70 80ptx", ""])
def test_a_kernel_that_ran_settles_what_the_files_leave_open(preflight, machine, targets):
    machine.gpus({"sm": 90})
    assert preflight(*torch_wheels(KNOWN_GOOD, targets)).check("torch.arch")["status"] in (
        "warn",
        "skip",
    )
    assert preflight(quick=False).check("torch.arch")["status"] == "pass"


@pytest.mark.parametrize(
    ("error", "code"),
    [("no kernel image is available", "torch.arch"), ("CUDA out of memory", "gpu.busy"),
     ("illegal memory access", "gpu.kernel-failed"), ("crash", "gpu.kernel-failed")],
)  # fmt: skip
def test_only_the_default_depth_launches_kernels(preflight, monkeypatch, error, code):
    monkeypatch.setenv("STANDIN_KERNEL", error)
    quick = preflight(*torch_wheels(KNOWN_GOOD))
    assert (quick.code, "gpu.kernel" in quick.json["summary"]) == (0, True)
    assert preflight(quick=False).raised == {code: "fail"}


def test_torch_is_never_imported_when_quick_or_already_known_bad(preflight, machine, tmp_path):
    preflight(*torch_wheels(KNOWN_GOOD, extra=f"open({str(tmp_path / 'imported')!r}, 'w')"))
    machine.gpus({"sm": 120})
    assert preflight(quick=False).json["cause"] == "torch.arch"
    assert not (tmp_path / "imported").exists()


def test_a_torch_that_does_not_import_is_damaged(preflight):
    result = preflight(*torch_wheels(KNOWN_GOOD, extra="import nothing_like_it"), quick=False)
    assert "nothing_like_it" in result.check("torch.damaged")["detail"]


def test_no_torch(preflight):
    assert preflight().raised == {"torch.missing": "fail"}


@pytest.mark.parametrize(
    "file", ["nvidia/nccl/lib/libnccl.so.2", "torch/nn.py", "torch/version.py"]
)
def test_a_missing_file(preflight, environment, file):
    environment.install(*torch_wheels(KNOWN_GOOD))
    (environment.site / file).unlink()
    assert preflight().raised == {"torch.damaged": "fail"}


def test_a_library_cut_short_is_damaged_but_a_stripped_one_is_not(preflight, environment):
    environment.install(*torch_wheels(KNOWN_GOOD))
    path = environment.site / "nvidia/nccl/lib/libnccl.so.2"
    subprocess.run(["strip", path], check=True)
    assert preflight().raised == {}
    os.truncate(path, 3000)
    assert "cut short" in preflight().check("torch.damaged")["detail"]


def test_a_missing_dependency(preflight):
    torch, *nvidia = torch_wheels(KNOWN_GOOD, requires=["sympy"])
    assert "sympy" in preflight(torch, *nvidia[:-1]).check("torch.damaged")["detail"]
    assert (
        "libnccl.so.2 is not found"
        in preflight(wheel("sympy", "1.0")).check("torch.damaged")["detail"]
    )


def test_another_cudas_wheel_matters_only_if_its_file_won(preflight):
    ours, theirs = torch_wheels(KNOWN_GOOD), nvidia_wheels(13)
    assert preflight(*theirs, *ours).raised == {}
    assert (
        "nvidia-nccl-cu13 2.13 has overwritten"
        in preflight(*theirs).check("torch.mixed-cuda")["detail"]
    )


def test_a_pinned_library_replaced_by_one_without_its_symbols(preflight):
    older = wheel(
        "nvidia-nccl-cu12", "2.1", {"nvidia/nccl/lib/libnccl.so.2": library("libnccl.so.2")}
    )
    assert (
        "nccl12"
        in preflight(*torch_wheels(KNOWN_GOOD)[:-1], older).check("torch.mixed-cuda")["detail"]
    )


@pytest.fixture
def on_path(tmp_path, monkeypatch, machine):
    folder = tmp_path / "system cuda"
    folder.mkdir()
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{folder}:{machine.folder}")
    return lambda name, source="": (folder / name).write_bytes(library(name, source))


@pytest.mark.parametrize("beside_driver", [False, True])
def test_the_remedy_for_a_shadowed_library_works_when_pasted(
    preflight, machine, on_path, environment, beside_driver
):
    on_path("libnvJitLink.so.12")
    if beside_driver:
        for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
            (machine.folder / name).rename(machine.folder.with_name("system cuda") / name)
    finding = preflight(*torch_wheels(KNOWN_GOOD)).check("torch.shadowed")
    assert "system cuda/libnvJitLink.so.12" in finding["detail"]
    again = '"$0" -m gpuready preflight --quick --only torch --python "$1"'
    pasted = subprocess.run(
        ["sh", "-c", f"{finding['fix']}; {again}", sys.executable, environment.python]
    )
    assert pasted.returncode == 0


def test_libraries_on_the_path_that_do_no_harm(preflight, on_path):
    on_path("libnvJitLink.so.12", "char newer[9999] = {1}; void jit_link(void) {}")
    on_path("libnccl.so.2")  # torch's RPATH outranks it
    assert preflight(*torch_wheels(KNOWN_GOOD)).raised == {}


def test_a_torch_that_preloads_its_own_nvjitlink_is_not_shadowed(preflight, on_path):
    on_path("libnvJitLink.so.12")
    assert preflight(*torch_wheels(KNOWN_GOOD, extra="# reads /proc/self/maps")).raised == {}


def test_a_cudnn_part_on_the_path_may_clash(preflight, on_path):
    on_path("libcudnn_ops.so.9", "char other[9999] = {1};")
    assert preflight(*torch_wheels(KNOWN_GOOD, requires=[CUDNN.name]), CUDNN).raised == {
        "torch.shadowed": "warn"
    }


def test_a_cudnn_part_that_does_clash_is_the_cause(preflight, on_path, monkeypatch):
    on_path("libcudnn_ops.so.9", "char other[9999] = {1};")
    monkeypatch.setenv("STANDIN_KERNEL", "CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH")
    assert preflight(
        *torch_wheels(KNOWN_GOOD, requires=[CUDNN.name]), CUDNN, quick=False
    ).raised == {"torch.shadowed": "fail"}


def test_a_build_that_keeps_cuda_outside_the_wheel(preflight, on_path):
    on_path("libcusparse.so.12", "void sparse(void) {}")
    on_path("libnccl.so.2", "void nccl12(void) {}")
    assert preflight(torch_wheels(KNOWN_GOOD)[0]).raised == {}


@pytest.mark.parametrize(
    ("build", "other", "code"),
    [
        (KNOWN_GOOD, companion("torchvision", "0.20.1+cu124", ["torch==2.5.1"]), None),
        (KNOWN_GOOD, companion("torchvision", "0.20.1+cpu", ["torch==2.5.1"]), None),
        (KNOWN_GOOD, companion("torchvision", "0.20.1+cu118", ["torch==2.5.1"]), "torch.companion"),
        (KNOWN_GOOD, companion("torchvision", "0.21.0+cu121", ["torch==2.6.0"]), "torch.companion"),
        (KNOWN_GOOD, companion("torchaudio", "2.5.1+cu124", ["torch==2.5.1"]), "torch.companion"),
        ("2.14.1+cu126", companion("torchaudio", "2.11.0+cu126"), None),
        ("2.8.0+cu126", companion("torchaudio", "2.11.0+cu126"), "torch.companion"),
        ("2.6.0a0+cu121", companion("torchvision", "0.21.0", ["torch>=2.6"]), None),
        (KNOWN_GOOD, wheel("xformers", "0.0.30", requires=["torch==2.7.0"]), "torch.companion"),
        (KNOWN_GOOD, wheel("triton", "3.3.0"), "torch.companion"),
        (KNOWN_GOOD, wheel("numpy", "2.1.0"), None),
        ("2.2.2+cu121", wheel("numpy", "2.1.0"), "torch.numpy"),
    ],
)
def test_companions(preflight, build, other, code):
    assert preflight(*torch_wheels(build, requires=["triton==3.1.0"]), other).json["cause"] == code


def test_an_interpreter_that_is_absent_old_or_no_python(gpuready, machine, tmp_path):
    def cause(script):
        program = tmp_path / "python"
        program.unlink(missing_ok=True)
        if script:
            program.write_text(f"#!/bin/sh\n{script}\n")
            program.chmod(0o755)
        result = gpuready("preflight", "--json", "--python", program)
        return result.code, result.json["cause"]

    assert cause(None) == cause("exit 3") == (1, "python.not-found")
    assert cause("""echo '{"version": [3, 8, 10]}'""") == (1, "python.too-old")


NO_LZMA = "raise ModuleNotFoundError('no _lzma', name='_lzma')"


class TestStack:
    @pytest.fixture
    def stack(self, preflight, environment):
        environment.install(*torch_wheels(KNOWN_GOOD))
        return lambda *wheels, quick=True: preflight(*wheels, only="stack", quick=quick)

    def test_a_whole_stack_is_ready_and_says_that_there_is_no_recipe(
        self, stack, gpuready, environment
    ):
        assert stack(*stack_wheels(), quick=False).check("stack.works")["status"] == "pass"
        assert (
            "no recipe here"
            in gpuready("preflight", "--json", "--python", environment.python).json["summary"]
        )

    def test_a_tracker_that_the_recipe_asks_for(self, stack, small_project, monkeypatch):
        for name in ("WANDB_MODE", "WANDB_API_KEY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("NETRC", "none")
        small_project.set(training={"report_to": "wandb"})
        assert stack(*stack_wheels()).raised == {"stack.missing": "fail"}
        assert "wandb login" in stack(wheel("wandb", "0.20")).check("config.bad-value")["fix"]
        monkeypatch.setenv("WANDB_MODE", "offline")
        assert stack().raised == {}

    def test_missing(self, stack):
        result = stack(*stack_wheels()[:-1])
        assert (result.code, result.check("stack.missing")["detail"]) == (
            1,
            "not installed: datasets",
        )

    @pytest.mark.parametrize("version", ["5.19.0", "5.27.1"])
    def test_a_transformers_that_would_ignore_this_torch(self, stack, version):
        finding = stack(*stack_wheels(transformers=version)).check("stack.incompatible")
        assert "needs torch>=2.6, and 2.5.1+cu121" in finding["detail"]
        assert "transformers==5.18.0" in finding["fix"]

    @pytest.mark.parametrize(
        ("cause", "remedy"),
        [
            ("import wandb", "uninstall wandb"),
            ("import _lzma_gone", None),
            (NO_LZMA, "without lzma"),
        ],
    )
    def test_an_import_error_from_elsewhere_gets_its_own_remedy(self, stack, cause, remedy):
        wandb = wheel("wandb", "0.12.0", {"wandb/__init__.py": "raise ImportError('old protobuf')"})
        tested = builds.tested_stack(Version(KNOWN_GOOD), sys.version_info[:2])
        trl = wheel("trl", tested["trl"], {"trl/__init__.py": cause})
        result = stack(*stack_wheels(**tested), trl, wandb, quick=False)
        fix = result.check("stack.incompatible")["fix"]
        assert (remedy or "--force-reinstall") in fix

    def test_packages_that_fail_only_when_used(self, stack):
        broken = wheel("peft", "0.22.0", {"peft/__init__.py": ""})
        assert (
            "LoRA step"
            in stack(*stack_wheels(), broken, quick=False).check("stack.incompatible")["detail"]
        )

    @pytest.mark.parametrize(
        ("package", "override", "fails"),
        [
            ({"binaries": ["124"]}, None, False),
            ({"binaries": ["124"], "version": "0.45.0"}, None, True),
            ({"binaries": ["118", "130"]}, None, True),
            ({"targets": "90"}, None, True),
            ({}, "124", False),
            ({}, "118", True),
            ({}, "", True),
        ],
    )
    def test_bitsandbytes(self, stack, monkeypatch, package, override, fails):
        if override is not None:
            monkeypatch.setenv("BNB_CUDA_VERSION", override)
        others = [item for item in stack_wheels() if item.name != "bitsandbytes"]
        assert stack(*others, bitsandbytes(**package)).raised == (
            {"stack.bitsandbytes": "fail"} if fails else {}
        )

    def test_no_compiler(self, stack, monkeypatch):
        monkeypatch.setenv("CC", "no-such-compiler")
        assert stack(*stack_wheels(), wheel("triton", "3.3.0")).raised == {
            "stack.no-compiler": "warn"
        }
