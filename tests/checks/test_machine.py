"""The GPU, driver and host checks, through the command line and against a stand-in driver."""

import pytest

from gpuready.checks.driver import diagnose
from gpuready.checks.gpu import _occupied
from gpuready.machine.driver import Driver, read_driver
from gpuready.machine.gpu import Answer, Gpu
from gpuready.machine.host import Host
from standins.machine import ABSENT, CRASH, HANG
from standins.wheels import torch_wheels

SMI_ROW = "0, Old Card, GPU-00000000-0000-0000-0000-000000000000, 550.54.14, 40960, 12"


@pytest.fixture
def preflight(gpuready, machine, environment):
    environment.install(*torch_wheels("2.5.1+cu121"))
    flags = [
        "--quick",
        "--json",
        "--only",
        "python,gpu,driver,torch,host",
        "--python",
        environment.python,
    ]
    return lambda *more: gpuready("preflight", *flags, *more)


@pytest.mark.parametrize(
    ("driver", "host", "code", "remedy"),
    [
        ({"nvml": ABSENT, "libcuda": ABSENT}, {}, "gpu.none", "--device cpu"),
        ({"nvml": ABSENT, "libcuda": 34}, {}, "gpu.none", "--device cpu"),
        (
            {"nvml": ABSENT, "libcuda": ABSENT},
            {"other_accelerator": "AMD"},
            "gpu.other-vendor",
            "cpu",
        ),
        ({}, {"other_accelerator": "Jetson"}, "gpu.other-vendor", "cpu"),
        (
            {"nvml": ABSENT, "libcuda": ABSENT},
            {"nvidia_devices": 1},
            "driver.not-loaded",
            "install",
        ),
        ({"nvml": 9, "libcuda": 100}, {}, "driver.not-loaded", "sudo modprobe nvidia"),
        ({"nvml": 9, "libcuda": 100}, {"in_wsl": True}, "driver.not-loaded", "Windows"),
        ({"libcuda": ABSENT}, {}, "driver.not-loaded", "libnvidia-compute-550"),
        ({"libcuda": ABSENT}, {"in_container": True}, "driver.container", "compute,utility"),
        ({"nvml": 999, "libcuda": 100}, {"in_container": True}, "driver.container", "--gpus all"),
        ({"nvml": 18, "libcuda": 803}, {}, "driver.library-mismatch", "sudo reboot"),
        (
            {"nvml": 18, "libcuda": 804},
            {"in_container": True},
            "driver.library-mismatch",
            "on the host",
        ),
        ({"libcuda": 803}, {}, "driver.compat", "LD_LIBRARY_PATH"),
        ({"libcuda": 804}, {}, "driver.compat", "LD_LIBRARY_PATH"),
        ({"libcuda": 802}, {}, "driver.fabric", "nvidia-fabricmanager"),
        ({"libcuda": 999}, {}, "driver.uvm", "nvidia_uvm"),
        ({"libcuda": 34}, {}, "driver.stub", "unset LD_LIBRARY_PATH"),
        ({"libcuda": CRASH}, {}, "driver.unresponsive", "reboot"),
        ({"libcuda": 304}, {}, "driver.unresponsive", "reboot"),
        ({"libcuda": 46}, {}, "gpu.busy", "stop"),
        ({"nvml": 15, "libcuda": 100}, {}, "gpu.unhealthy", "reboot"),
    ],
)
def test_only_the_root_cause_fails_and_torch_is_not_blamed(
    preflight, machine, driver, host, code, remedy
):
    machine.gpus(**driver)
    machine.host(**host)
    result = preflight()
    assert (result.code, result.json["cause"], result.raised) == (2, code, {code: "fail"})
    assert result.json["verdict"] == ("no-gpu" if code == "gpu.none" else "gpu-unusable")
    assert remedy in result.check(code)["fix"]
    assert "fix-torch" not in result.out


def test_a_driver_that_starts_and_offers_no_gpu_is_not_well():
    driver = Driver(Answer("NVML", "ok"), Answer("libcuda", "ok", version="12.4"))
    assert diagnose(driver, Host(in_container=True)).code == "driver.container"


@pytest.mark.parametrize("source", ["nvml", "libcuda", "nvidia-smi"])
def test_a_hang_becomes_a_finding(preflight, machine, monkeypatch, source):
    monkeypatch.setenv("GPUREADY_DRIVER_TIMEOUT", "2")
    machine.smi("sleep 60")
    machine.gpus(**{"nvml": ABSENT} if source == "nvidia-smi" else {source: HANG})
    assert "no answer in 2 seconds" in preflight().check("driver.unresponsive")["detail"]


@pytest.mark.parametrize("nvml", [ABSENT, CRASH])
def test_the_drivers_reserve_is_not_free(machine, nvml):
    machine.gpus(nvml=nvml)
    machine.smi(f'echo "{SMI_ROW}, 8.0, 40448"')
    assert read_driver().visible[0].free == 40448 << 20


@pytest.mark.parametrize("nvml", [ABSENT, CRASH])
def test_an_old_nvidia_smi_stands_in_for_nvml(preflight, machine, nvml):
    machine.gpus(nvml=nvml)
    machine.smi(f'case "$1" in *compute_cap*) exit 2;; esac; echo "{SMI_ROW}"')
    result = preflight()
    assert (result.code, result.raised) == (0, {})
    assert "550.54.14" in result.check("driver.status")["detail"]
    assert "gpu.health" in result.json["summary"]


def test_an_error_that_nvidia_smi_prints_is_not_taken_for_a_gpu(preflight, machine):
    machine.gpus(nvml=ABSENT, libcuda=803)
    machine.smi("echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert preflight().json["cause"] == "driver.library-mismatch"


@pytest.mark.parametrize(
    ("mask", "raised"),
    [("", "fail"), ("-1", "fail"), ("2", "fail"), ("all", "fail"), ("0,0", "fail"), ("0,7", "warn"),
     ("1,0", None), ("0,-1", None), ("GPU-00000001", None)],
)  # fmt: skip
def test_cuda_visible_devices(preflight, machine, monkeypatch, mask, raised):
    machine.gpus({}, {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert preflight().raised == ({"gpu.hidden": raised} if raised else {})


@pytest.mark.parametrize(
    ("gpu", "raised"),
    [
        ({"used": 900}, {}),
        ({"used": 20000}, {"gpu.busy": "warn"}),
        ({"used": 39000}, {"gpu.busy": "fail"}),
        ({"mode": 2}, {"gpu.busy": "fail"}),
        ({"mode": 3}, {}),
        ({"ecc": 3}, {"gpu.unhealthy": "fail"}),
        ({"lost": 1}, {"gpu.unhealthy": "fail"}),
        ({"throttle": 0x40}, {"gpu.unhealthy": "warn"}),
        ({"throttle": 0x1}, {}),
        ({"sm": 120}, {"torch.arch": "fail"}),
    ],
)
def test_a_gpus_state_counts_only_if_it_is_selected(preflight, machine, monkeypatch, gpu, raised):
    machine.gpus({}, gpu)
    assert preflight().raised == raised
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert preflight().code == 0


def test_the_remedy_for_a_busy_gpu_works_when_applied(preflight, machine, monkeypatch):
    machine.gpus({"used": 40000}, {})
    variable, _, value = preflight().json["next"].removeprefix("export ").partition("=")
    monkeypatch.setenv(variable, value)
    assert preflight().raised == {}


def test_mig_mode_without_an_instance(preflight, machine):
    machine.gpus({"mig": 1}, libcuda=100)
    assert "MIG" in preflight().check("gpu.unhealthy")["detail"]


def test_a_cpu_run_does_not_ask_the_driver(preflight, machine):
    machine.gpus(nvml=HANG, libcuda=HANG)
    result = preflight("--device", "cpu")
    assert (result.code, result.check("gpu.present")["status"]) == (0, "skip")


def test_warnings_block_only_when_strict_and_ignored_codes_never(preflight, machine):
    machine.host(shared_memory=64 << 20)
    assert (preflight().code, preflight().raised) == (0, {"host.shm": "warn"})
    assert (preflight("--strict").code, preflight("--strict").json["cause"]) == (1, "host.shm")
    ignored = preflight("--strict", "--ignore", "host.shm")
    assert (ignored.code, ignored.check("host.shm")["ignored"]) == (0, True)


def test_a_selected_check_fails_with_its_prerequisite(gpuready, machine, environment):
    machine.no_gpu()
    environment.install(*torch_wheels("2.5.1+cu121"))
    result = gpuready(
        "preflight", "--quick", "--json", "--only", "torch.arch", "--python", environment.python
    )
    assert (result.code, result.json["cause"]) == (2, "gpu.none")


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--only", "gpus"], "did you mean gpu?"), (["--ignore", "gpu.bussy"], "gpu.busy"),
     (["--device", "tpu"], "cuda, cpu"), (["--only", "data"], "needs a config"),
     (["--config", "nowhere.yaml"], "no recipe at"), (["--quik"], "--quik")],
)  # fmt: skip
def test_a_usage_error_exits_1_so_that_2_means_the_gpu(gpuready, flags, message):
    result = gpuready("preflight", *flags)
    assert result.code == 1
    assert message in result.err


@pytest.mark.parametrize(
    ("name", "status"), [("NVIDIA GH200 480GB", "warn"), ("NVIDIA H100", "fail")]
)
def test_memory_that_no_process_holds_only_warns_beside_a_grace_cpu(name, status):
    assert _occupied(Gpu(0, name, total=96 << 30, used=90 << 30)).status == status


def test_nvmls_reserve_is_not_free(preflight, machine):
    machine.gpus({"mib": 23552, "used": 1024, "reserved": 512})
    assert preflight().check("gpu.free")["detail"] == "21.5 GiB free"
