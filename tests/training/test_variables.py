"""What a training process is told about the machine."""

import pytest

from gpuready.checks.facts import Facts, Options
from gpuready.machine.driver import Driver
from gpuready.machine.gpu import Answer, Gpu
from gpuready.project import Project

RTX_4090 = "NVIDIA GeForce RTX 4090"
NO_P2P = {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}


@pytest.fixture
def variables(tmp_path, monkeypatch):
    for name in (*NO_P2P, "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)

    def of(names, version, *, torchrun=True, device="cuda"):
        gpus = tuple(Gpu(index, name) for index, name in enumerate(names))
        managed = Answer("NVML", "ok", version=version, gpus=gpus)
        driver = Driver(managed, Answer("libcuda", "ok", version="12.2", gpus=gpus[:1]))
        facts = Facts(Project(tmp_path), Options(device=device), driver)
        return facts.training_variables(torchrun=torchrun)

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
    assert variables(names, version) == expected
    assert variables(names, version, device="cpu") == {}


def test_the_users_own_settings_stand_and_one_process_gets_one_gpu(variables, monkeypatch):
    monkeypatch.setenv("NCCL_IB_DISABLE", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    assert variables([RTX_4090] * 2, "535.183.01", torchrun=False) == {
        "NCCL_P2P_DISABLE": "1",
        "NCCL_IB_DISABLE": "0",
        "CUDA_VISIBLE_DEVICES": "1",
    }
