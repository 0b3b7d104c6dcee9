"""The idle readings of every preflight, from the stand-in driver."""

import pynvml
import pytest

from gpuready.machine import driver
from gpuready.workers.nvml_device import Device

SOUND = {"recovery": 0, "watts": 450, "default_watts": 450, "slot": 16}


@pytest.fixture
def preflight(gpuready, machine):
    return lambda only="gpu.health": gpuready("preflight", "--quick", "--json", "--only", only)


@pytest.mark.parametrize(
    ("gpu", "raised", "words"),
    [
        ({"recovery": 1}, {"gpu.unhealthy": "fail"}, "needs a reset"),
        ({"recovery": 6}, {"gpu.unhealthy": "fail"}, "recovery action 6"),
        ({"throttle_error": 16}, {"gpu.unhealthy": "fail"}, "does not answer"),
        ({"mig": 1, "ecc": 2}, {"gpu.unhealthy": "fail"}, "2 uncorrected"),
        ({"watts": 225}, {"gpu.throttled": "warn"}, "225 W, and its default is 450 W"),
        ({"slot": 4}, {"gpu.link": "warn"}, "x4"),
        ({"watts": 420, "slot": 8, "lanes": 1, "throttle": 0x4}, {}, "power limit, PCIe slot"),
        ({"throttle": 0x8}, {}, "no faults"),
        ({"name": "NVIDIA GH200 480GB", "slot": 1}, {}, "no faults"),
    ],
)
def test_faults_and_what_only_looks_like_one(preflight, machine, gpu, raised, words):
    machine.gpus(SOUND | gpu)
    result = preflight()
    (finding,) = result.json["checks"]
    assert (result.raised, words in finding["detail"]) == (raised, True)


def test_each_fault_of_each_gpu_is_one_finding(preflight, machine):
    machine.gpus(SOUND | {"watts": 200, "slot": 1}, SOUND | {"recovery": 1, "ecc": 1})
    codes = [finding["code"] for finding in preflight().json["checks"]]
    assert codes == ["gpu.throttled", "gpu.link", "gpu.unhealthy"]


def test_a_gpu_that_gives_no_readings_does_not_pass(preflight, machine):
    machine.gpus({"throttle_error": 3})
    assert preflight().check("gpu.health")["status"] == "skip"


def test_mig_on_some_cards_matters_until_the_others_are_chosen(preflight, machine, monkeypatch):
    machine.gpus({}, {"mig": 1})
    assert "MIG is on for GPU 1" in preflight().check("gpu.unhealthy")["detail"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-00000000")
    assert preflight().raised == {}


def test_memory_shared_with_the_host_is_free_only_if_the_host_has_it(
    preflight, machine, monkeypatch
):
    machine.gpus({"name": "NVIDIA GB10", "sm": 121, "mib": 120 << 10, "integrated": 1})
    monkeypatch.setattr(driver, "available_memory", lambda: 30 << 30)
    assert "30.0 GiB of 120.0 GiB free" in preflight("gpu.free").check("gpu.busy")["detail"]


def test_a_call_that_the_binding_has_dropped_is_an_unknown_reading(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda _: object())
    monkeypatch.delattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", raising=False)
    assert Device(0).clock_reasons() is None


def test_eight_gpus_get_longer_to_wake(monkeypatch):
    monkeypatch.setattr(driver, "count_device_files", lambda: 8)
    assert driver.timeout() == 95
