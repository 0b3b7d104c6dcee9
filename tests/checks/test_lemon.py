"""`gpu-check`'s verdict. The driver is the stand-in, and the timed steps' figures are planted."""

import time

import pytest

from gpuready.base.process import Finished
from gpuready.catalog import speeds
from gpuready.catalog.speeds import SOUND_CARDS, sound_card
from gpuready.checks.gpu_check import host, measure, readings, speed
from gpuready.checks.gpu_check.measure import Device
from gpuready.machine.gpu import Gpu
from gpuready.workers import client
from gpuready.workers.messages.gpu_check import GPU_CHECK
from standins.wheels import torch_wheels

RTX_4090 = {"name": "NVIDIA GeForce RTX 4090", "sm": 89, "mib": 24564, "degrees": 70, "lanes": 16,
            "throttle": 0x4}  # fmt: skip
SOUND = {"tflops": 165, "tflops_sustained": 160, "bandwidth": 920, "from_host": 24, "to_host": 24,
         "bus": 12, "load_began": 0, "load_ended": 30}  # fmt: skip
# By the driver's name: every published speed of a sound card, and DCGM's least bandwidth.
PUBLISHED = {
    "Tesla T4": ([24, 41.91, 42.71, 41.93], 183), "Tesla V100-SXM2-16GB": ([94, 94.84, 96], 607),
    "Tesla V100-PCIE-32GB": ([], 607), "NVIDIA A10": ([], 480), "NVIDIA A10G": ([69.7], 363),
    "NVIDIA L4": ([91.4, 70.89, 59.4, 54.9], 198), "NVIDIA L40": ([170.3], None),
    "NVIDIA L40S": ([252, 269.15], 525), "NVIDIA A40": ([], 424),
    "NVIDIA RTX A5000": ([93.9], 507), "NVIDIA RTX A6000": ([131.2, 123.34], 506),
    "NVIDIA RTX 6000 Ada Generation": ([278.5], None),
    "NVIDIA A100-PCIE-40GB": ([253, 256, 234.14], 970),
    "NVIDIA A100 80GB PCIe": ([253, 256], 1121), "NVIDIA A100-SXM4-40GB": ([246], None),
    "NVIDIA A100-SXM4-80GB": ([271, 268, 265], 1173), "NVIDIA H100 PCIe": ([499.5, 495.93], None),
    "NVIDIA H100 NVL": ([488.5], 2043),
    "NVIDIA H100 80GB HBM3": ([794.5, 821, 797.51, 783.66], 1905),
    "NVIDIA H200": ([794.5, 790.29], None), "NVIDIA H200 NVL": ([], 2212),
    "NVIDIA GH200 480GB": ([852.5, 842.5], None), "NVIDIA B200": ([1745, 1696], 4072),
    "NVIDIA GeForce RTX 3090": ([78, 76.34, 76.68], None),
    "NVIDIA GeForce RTX 4090": ([178.8, 160.53, 162.39, 173.31], None),
    "NVIDIA GeForce RTX 5090": ([236, 242.18, 221.65, 240.05], None),
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": ([], 1147),
}  # fmt: skip
# One card of each was timed, or for the L4 two that differ by 40%.
UNCONFIRMED = {
    "A10G", "L4", "L40", "RTX A5000", "RTX 6000 Ada", "A100 SXM 40GB", "H100 NVL", "GH200",
}  # fmt: skip


def reply(steps, figures, outcomes=None):
    answers = [
        {"step": step, "outcome": (outcomes or {}).get(step, "passed"), "detail": step,
         "figures": figures if step in ("flops", "all-reduce") else {}, "seconds": 0}
        for step in steps
    ]  # fmt: skip
    return client.Reply("gpu_check", answers, Finished(0, "", ""))


def card(name, tflops, bandwidth, index=0):
    figures = {"tflops": tflops, "tflops_sustained": tflops, "bandwidth": bandwidth}
    return Device(Gpu(index, name), reply(["flops"], figures))


def statuses(device):
    return [finding.status for finding in speed.against_a_sound_card(device)]


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_published_figure_of_a_sound_card_passes(name):
    speeds, floor = PUBLISHED[name]
    bandwidth = floor or 0.75 * sound_card(Gpu(0, name)).bandwidth
    for tflops in speeds:
        assert statuses(card(name, tflops, bandwidth)) == ["pass"]
    assert speeds or statuses(card(name, 1, bandwidth)) == ["pass", "skip"]
    assert statuses(card(name, 9999, bandwidth / 2))[0] == "fail"


@pytest.mark.parametrize("name", [name for name, (speeds, _) in PUBLISHED.items() if speeds])
def test_half_speed_fails_unless_the_floor_rests_on_one_figure(name):
    model = sound_card(Gpu(0, name))
    halved = card(name, min(PUBLISHED[name][0]) / 2, model.bandwidth)
    assert statuses(halved) == ["warn" if model.name in UNCONFIRMED else "fail"]


@pytest.mark.parametrize(
    ("name", "tflops", "bandwidth", "status"),
    [("Tesla T4", 0.4 * 42, 240, "warn"), ("Tesla T4", 15, 240, "fail"),
     ("NVIDIA H200", 790, 0.55 * 4800, "warn"), ("NVIDIA H200", 790, 0.4 * 4800, "fail")],
)  # fmt: skip
def test_between_sound_and_surely_slow_is_a_warning(name, tflops, bandwidth, status):
    assert statuses(card(name, tflops, bandwidth)) == [status]


def test_published_cards_of_one_model_are_good_siblings():
    speeds, _ = PUBLISHED[name := "NVIDIA GeForce RTX 4090"]
    together = [card(name, tflops, 920, index) for index, tflops in enumerate(speeds)]
    assert [finding.status for finding in speed.siblings(together, [])] == ["pass"]


def test_every_card_in_the_table_is_tried_above():
    assert {sound_card(Gpu(0, name)) for name in PUBLISHED} == set(SOUND_CARDS)


@pytest.mark.parametrize(
    "gpu",
    [Gpu(0, "NVIDIA GeForce RTX 4090 Laptop GPU"), Gpu(0, "NVIDIA GeForce RTX 4090 D"),
     Gpu(0, "NVIDIA A10-4Q"), Gpu(0, "NVIDIA H100 80GB HBM3", mig=True)],
)  # fmt: skip
def test_a_smaller_namesake_is_not_held_to_the_larger_cards_speed(gpu):
    assert sound_card(gpu) is None


@pytest.mark.parametrize(
    ("slowed", "status"),
    [([], "pass"), ([0x8], "pass"), ([0x20] * 5, "pass"), ([0x8] * 3, "warn"),
     ([0x20] * 30, "warn"), ([0x48] * 30, "fail"), ([0x88] * 30, "fail")],
)  # fmt: skip
def test_a_slowdown_counts_when_it_lasts(slowed, status):
    masks = slowed + [0x4] * (60 - len(slowed))
    blank = dict.fromkeys(("temperature", "power", "clock"))
    samples = [(n / 2, blank | {"clock_reasons": mask}) for n, mask in enumerate(masks)]
    device = Device(Gpu(0, "GPU"), reply(["flops"], SOUND), samples)
    assert readings.heat(device).status == status


@pytest.fixture
def gpu_check(gpuready, machine, environment, monkeypatch):
    """Takes, for each GPU, changes to its readings, its figures and its steps' outcomes."""
    environment.install(*torch_wheels("2.5.1+cu121"))
    monkeypatch.setattr(host, "usable_cores", lambda: 16)
    monkeypatch.setattr(host, "_BLOCK", 1024)
    monkeypatch.setattr(host, "_SLOW_DISK", 0)
    monkeypatch.setattr(measure, "_INTERVAL", 0.01)
    call = client.call

    def run(*gpus, form="--json"):
        def planted(python, worker, request, **options):
            if worker is not GPU_CHECK:
                return call(python, worker, request, **options)
            own, began = gpus[request["index"]], time.time()
            time.sleep(0.3 * ("flops" in request["steps"]))
            figures = SOUND | {name: own[name] for name in SOUND.keys() & own}
            window = {"load_began": began - 1, "load_ended": began + 60}
            return reply(request["steps"], figures | window, own.get("outcomes"))

        machine.gpus(*(RTX_4090 | gpu for gpu in gpus))
        monkeypatch.setattr(client, "call", planted)
        return gpuready("gpu-check", "--python", environment.python, form)

    return run


@pytest.mark.parametrize(
    ("gpu", "raised", "recommendation"),
    [
        ({}, {}, "keep"),
        ({"tflops": 90, "tflops_sustained": 90}, {"gpu.slow": "fail"}, "give-back"),
        ({"tflops_sustained": 60}, {"gpu.slow": "fail"}, "give-back"),
        ({"tflops": 90, "utilization": 99}, {"gpu.busy": "fail"}, None),
        ({"throttle": 0x8}, {"gpu.throttled": "fail"}, "give-back"),
        ({"throttle": 0x24, "degrees": 89}, {"gpu.throttled": "warn"}, "keep"),
        ({"lanes": 4}, {"gpu.link": "warn"}, "keep"),
        ({"replays": 100}, {"gpu.link": "warn"}, "keep"),
        ({"xid": 79}, {"gpu.unhealthy": "fail"}, "give-back"),
        ({"xid": 145}, {"gpu.unhealthy": "warn"}, "keep"),
        ({"name": "NVIDIA L4", "tflops": 30, "tflops_sustained": 20}, {"gpu.slow": "warn"}, "keep"),
        ({"xid": 63}, {"gpu.unhealthy": "warn"}, "keep"),
        ({"recovery": 2}, {"gpu.unhealthy": "fail"}, "give-back"),
        ({"outcomes": {"vram": "wrong"}}, {"gpu.unhealthy": "fail"}, "give-back"),
        ({"outcomes": {"bf16": "wrong"}}, {"gpu.kernel-failed": "fail"}, "give-back"),
        ({"outcomes": {"convolution": "failed"}}, {"gpu.kernel-failed": "fail"}, None),
    ],
    ids=str,
)
def test_keep_it_or_give_it_back(gpu_check, gpu, raised, recommendation):
    result = gpu_check(gpu)
    assert (result.raised, result.json["recommendation"]) == (raised, recommendation)
    assert result.code == (0 if recommendation == "keep" else 2)
    ending = {"keep": "keep it.", "give-back": "give it back.", None: "machine is sound."}
    assert result.json["summary"].endswith(ending[recommendation])


def test_an_unknown_card_gets_its_figures_and_no_verdict_on_speed(gpu_check):
    result = gpu_check({"name": "NVIDIA X1", "tflops": 3, "deaf": 1})
    (device,) = result.json["devices"]
    assert (result.code, device["tflops"], device["temperature"]) == (3, 3, 70)
    assert (result.check("gpu.speed")["status"], result.check("gpu.xid")["status"]) == ("skip",) * 2
    assert (result.json["verdict"], result.json["recommendation"]) == ("unproven", None)


def test_a_card_that_is_judged_on_bandwidth_alone_is_unproven(gpu_check, monkeypatch):
    cards = [card._replace(tflops=None) for card in speeds.SOUND_CARDS]
    monkeypatch.setattr(speeds, "SOUND_CARDS", cards)
    assert gpu_check({}).code == 3
    assert gpu_check({"bandwidth": 100}).json["recommendation"] == "give-back"


def test_a_narrow_slot_is_one_finding(gpu_check):
    checks = gpu_check({"slot": 1, "lanes": 1, "from_host": 0.8}).json["checks"]
    assert [check["id"] for check in checks if check["code"]] == ["gpu.health"]


def test_the_slowest_of_several_is_named_once(gpu_check):
    checks = gpu_check({}, {"tflops_sustained": 125}, {"bandwidth": 400}).json["checks"]
    raised = [(c["id"], c["status"], c["detail"][:5]) for c in checks if c["code"]]
    assert raised == [("gpu.speed.2", "fail", "GPU 2"), ("gpu.siblings", "warn", "GPU 1")]


def test_a_sibling_settles_what_one_published_figure_cannot(gpu_check):
    l4 = {"name": "NVIDIA L4", "tflops": 70, "tflops_sustained": 55, "bandwidth": 230}
    result = gpu_check(l4, l4 | {"tflops": 30, "tflops_sustained": 25})
    assert result.check("gpu.speed.1")["status"] == "warn"
    assert result.json["recommendation"] == "give-back"


def test_the_remedy_for_lost_peer_copies_works(gpu_check, monkeypatch):
    gpus = ({"outcomes": {"peer-copy": "wrong"}}, {})
    assert "NCCL_P2P_DISABLE=1" in gpu_check(*gpus).check("gpu.link")["fix"]
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    assert gpu_check(*gpus).raised == {"gpu.link": "warn"}


def test_a_failed_all_reduce_is_first_blamed_on_a_small_shm(gpu_check, machine):
    gpus = ({"outcomes": {"all-reduce": "failed"}}, {})
    assert gpu_check(*gpus).raised == {"gpu.link": "fail"}
    machine.host(shared_memory=64 << 20, in_container=True)
    result = gpu_check(*gpus)
    assert "--shm-size" in result.check("host.shm")["fix"]
    assert result.json["recommendation"] is None


def test_nvlink_cards_are_expected_to_use_it(gpu_check):
    a100 = {"name": "NVIDIA A100-SXM4-40GB", "tflops": 250, "bandwidth": 1380}
    assert "NVLink" in gpu_check(a100, a100).check("gpu.link")["detail"]


def test_too_few_cores_and_too_little_ram(gpu_check, machine, monkeypatch):
    machine.host(memory=8 << 30)
    monkeypatch.setattr(host, "usable_cores", lambda: 1.5)
    assert gpu_check({}).raised == {"host.slow": "warn", "host.ram": "warn"}


def test_the_markdown_has_what_a_provider_needs(gpu_check):
    text = gpu_check({"tflops": 90}, form="--markdown").out
    wanted = (
        "GPU-00000000-",
        "UTC",
        "550.54.14",
        "90 TFLOP/s",
        "178.8",
        "mag-/gpu",
        "give it back",
    )
    assert [words for words in wanted if words not in text] == []
