"""The sampler and the Xid listener, against the stand-in driver."""

import time

from gpuready.findings.xid import look_up
from gpuready.machine.gpu import slowdowns
from gpuready.machine.monitor import Monitor


def test_readings_come_each_interval_and_an_xid_once_with_its_gpu(machine):
    hot = {"degrees": 91, "throttle": 0x4C, "utilization": 97, "used": 1024, "xid": 79}
    machine.gpus({}, hot, {"deaf": 1}, {"lost": 1})
    samples = []
    with Monitor(0.01, samples.append) as monitor:
        while len(samples) < 3:
            assert monitor.wait_for_sample(60)
    count = len(samples)
    xids = [[gpu["xids"] for gpu in sample["gpus"]] for sample in samples[:3]]
    assert xids == [[[], [], None, None], [[], [79], None, None], [[], [], None, None]]
    quiet, busy, _, lost = samples[0]["gpus"]
    assert (busy["temperature"], busy["utilization"], busy["memory_used"]) == (91, 97, 2**30)
    assert slowdowns(busy["clock_reasons"]) == ["hardware thermal slowdown"]
    assert (quiet["temperature"], quiet["lost"], lost["lost"]) == (None, False, True)
    time.sleep(0.1)
    assert len(samples) == count


def test_without_nvml_no_one_waits(machine):
    machine.no_gpu()
    samples = []
    with Monitor(0.01, samples.append) as monitor:
        assert (monitor.wait_for_sample(600), samples) == (False, [])


def test_an_xid_says_whose_fault_it_is():
    kinds = [look_up(number).kind for number in (79, 149, 31, 63, 45, 999)]
    assert kinds == ["hardware", "hardware", "program", "wear", "follow-up", "unknown"]


def test_every_xid_for_which_nvidia_asks_a_reset_or_a_restart_is_a_fault():
    numbers = (46, 62, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158)
    assert [number for number in numbers if not look_up(number).proves_a_fault] == []
