"""What a training process is told about the machine."""

import pytest

from gpuready.machine.driver import Driver
from gpuready.machine.gpu import Answer, Gpu
from gpuready.plan.hardware import Hardware

RTX_4090 = "NVIDIA GeForce RTX 4090"
NO_P2P = {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}


@pytest.fixture
def variables(monkeypatch):
    for name in NO_P2P:
        monkeypatch.delenv(name, raising=False)

    def of(names, version, *, mask=None, used=1):
        gpus = tuple(Gpu(index, name) for index, name in enumerate(names))
        managed = Answer("NVML", "ok", version=version, gpus=gpus)
        driver = Driver(managed, Answer("libcuda", "ok", version="12.2", gpus=gpus), mask)
        return Hardware(gpus, driver).first(used).variables

    return of


@pytest.mark.parametrize(
    ("names", "version", "expected"),
    [
        ([RTX_4090] * 2, "535.183.01", NO_P2P),
        (["NVIDIA A100", RTX_4090], "550.40.06", NO_P2P),
        ([RTX_4090] * 2, "550.40.07", {}),
        ([RTX_4090] * 2, "550.120", {}),
        ([RTX_4090], "535.183.01", {}),
        (["NVIDIA A100"] * 2, "535.183.01", {}),
    ],
)
def test_peer_to_peer_is_off_only_where_the_driver_is_wrong(variables, names, version, expected):
    assert variables(names, version) == expected | {"CUDA_VISIBLE_DEVICES": "0"}


def test_the_users_own_settings_stand_and_one_process_gets_one_gpu(variables, monkeypatch):
    monkeypatch.setenv("NCCL_IB_DISABLE", "0")
    assert variables([RTX_4090] * 2, "535.183.01", mask="1,0") == {
        "NCCL_P2P_DISABLE": "1",
        "NCCL_IB_DISABLE": "0",
        "CUDA_VISIBLE_DEVICES": "1",
    }


def test_a_run_sees_its_own_gpus_and_a_cpu_run_none(variables):
    assert variables(["A100"] * 3, "550", used=2) == {"CUDA_VISIBLE_DEVICES": "0,1"}
    assert Hardware().variables == {"CUDA_VISIBLE_DEVICES": ""}
