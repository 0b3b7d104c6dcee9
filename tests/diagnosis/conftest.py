import pytest

from gpuready.diagnosis import supervisor


@pytest.fixture
def quick_watch(machine, monkeypatch):
    """`watch` on a machine with no GPU, without its pauses and its checks of that machine."""
    machine.no_gpu()
    monkeypatch.setattr(supervisor, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(supervisor, "_SAMPLE_SECONDS", 0.05)
    monkeypatch.setattr("gpuready.diagnosis.report._machine_now", lambda *_: [])
    monkeypatch.setattr("gpuready.diagnosis.watch._RETRY_SECONDS", 0)
