import shutil
import subprocess
import sys
import time

import pytest

from gpuready.base import process
from gpuready.machine.architectures import listed, read_architectures
from gpuready.machine.host import read_host


def test_the_host_is_read_from_sys_and_proc(tmp_path):
    files = {
        "sys/bus/pci/devices/a/vendor": "0x10de",
        "sys/bus/pci/devices/a/class": "0x030200",
        "sys/bus/pci/devices/b/vendor": "0x10de",
        "sys/bus/pci/devices/b/class": "0x040300",
        "sys/bus/pci/devices/c/vendor": "0x1002",
        "sys/bus/pci/devices/c/class": "0x038000",
        "proc/driver/nvidia/version": "NVRM version: x86_64 Kernel Module  550.54.14  Thu",
        "proc/sys/kernel/osrelease": "5.15.0-microsoft-standard-WSL2",
        "proc/meminfo": "MemTotal:  8000 kB",
        "sys/fs/cgroup/memory.max": "4096",
        ".dockerenv": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    host = read_host(tmp_path)
    assert (host.nvidia_devices, host.other_accelerator, host.kernel_driver) == (
        1,
        "AMD",
        "550.54.14",
    )
    assert (host.in_container, host.in_wsl, host.memory) == (True, True, 4096)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_architectures_are_read_from_what_nvcc_really_writes(tmp_path):
    (tmp_path / "k.cu").write_text("__global__ void k(int *a) { *a = 1; }")
    targets = [("80", "sm_80"), ("90a", "sm_90a"), ("86", "compute_86")]
    flags = [f"-gencode=arch=compute_{virtual},code={real}" for virtual, real in targets]
    command = [
        "nvcc",
        "-shared",
        "-Xcompiler",
        "-fPIC",
        "-cudart",
        "none",
        *flags,
        "k.cu",
        "-o",
        "k.so",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert listed(read_architectures(tmp_path / "k.so")) == "8.0, 8.6+PTX, 9.0a"
    assert read_architectures(tmp_path / "k.cu") == ()


def test_a_time_limit_ends_a_programs_children_too(tmp_path):
    script = f"(sleep 1; touch '{tmp_path}/alive') & echo started; sleep 60"
    done = process.run(["sh", "-c", script], timeout=0.5)
    time.sleep(1)
    assert (done.timed_out, done.ok, (tmp_path / "alive").exists()) == (True, False, False)


def test_quick_loads_no_heavy_library(machine, tmp_path):
    script = (
        "import sys, gpuready.cli\ntry: gpuready.cli.main()\nfinally:"
        " print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "preflight", "--quick"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert "gpuready.checks.preflight" in done.stderr
    assert "gpuready.checks.config_checks" not in done.stderr  # there is no config to check
    assert not {"torch", "numpy", "huggingface_hub", "tokenizers", "nox", "jinja2"} & {
        *done.stderr.split()
    }
