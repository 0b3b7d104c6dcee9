"""Is each GPU's way to the host sound, and the ways between them?"""

from __future__ import annotations

import os
from collections.abc import Sequence

from gpuready.catalog.speeds import sound_card
from gpuready.checks import host, torch
from gpuready.checks.gpu_check.measure import Device, Reply
from gpuready.checks.health import FEW_LANES, SLOT_REMEDY, has_narrow_slot
from gpuready.facts import Facts
from gpuready.findings import Finding, failed, passed, warned

_SLOW_LINK = 2.85  # GB/s: what Vast.ai asks of a host, and about four lanes of PCIe 3
_FASTER_THAN_PCIE = 50  # GB/s of bus bandwidth; two GPUs of a four-GPU board reach more
# DCGM's limits: in one test, and each minute on the fastest link.
_REPLAYS, _REPLAYS_A_MINUTE = 80, 31
_WITHOUT_P2P = (
    "run again with NCCL_P2P_DISABLE=1, which is slower but avoids a badly set IOMMU or PCIe"
    " switch; NCCL_DEBUG=INFO says more"
)


def host_link(device: Device, measured: str) -> Finding:
    gpu = device.gpu
    if gpu is None or not gpu.on_pcie:
        return passed(measured)
    # Only under load, because an idle link narrows and slows itself.
    lanes = max((sample["lanes"] or 0 for sample in device.under_load), default=0)
    generation = max((sample["generation"] or 0 for sample in device.under_load), default=0)
    detail = measured + (f", over PCIe {generation or '?'} x{lanes}" if lanes else "")
    counts = [(time, s["replays"]) for time, s in device.samples if s["replays"] is not None]
    if len(counts) > 1:
        (began, before), (ended, after) = counts[0], counts[-1]
        detail += f", with {after - before} packets sent again"
        if after - before > max(_REPLAYS, _REPLAYS_A_MINUTE * (ended - began) / 60):
            fix = "ask the provider to reseat the card or its riser, or for another machine"
            return warned("gpu.link", f"{gpu.label} has a noisy link: {detail}", fix)
    slow = min(device.figures["from_host"], device.figures["to_host"]) < _SLOW_LINK
    if has_narrow_slot(gpu):  # which has its own finding
        return passed(f"{detail}, in its narrow slot")
    if slow or 0 < lanes <= FEW_LANES:
        return warned("gpu.link", f"{gpu.label} has a slow link: {detail}", SLOT_REMEDY)
    return passed(detail)


def peer_copy(facts: Facts, replies: Sequence[Reply]) -> Finding:
    if (trouble := _trouble(replies)) is None:
        return passed(replies[0].result()["detail"])
    if {**os.environ, **facts.hardware.variables}.get("NCCL_P2P_DISABLE") == "1":
        detail = f"{trouble}; NCCL is set to avoid such copies"
        return warned("gpu.link", detail, "keep NCCL_P2P_DISABLE=1, and do not use device_map=auto")
    return failed("gpu.link", trouble, _WITHOUT_P2P)


def all_reduce(facts: Facts, replies: Sequence[Reply]) -> Finding:
    if trouble := _trouble(replies):
        detail = f"the all-reduce fails: {trouble}"
        for suspect in (torch.nccl, host.shared_memory):  # likelier causes than the link
            finding = suspect.run(facts)
            if isinstance(finding, Finding) and finding.code:
                return failed(finding.code, f"{detail}; {finding.detail}", finding.fix)
        return failed("gpu.link", detail, _WITHOUT_P2P)
    slowest = min((reply.result() for reply in replies), key=lambda r: r["figures"]["bus"])
    speed, detail = slowest["figures"]["bus"], slowest["detail"]
    cards = [sound_card(gpu) for gpu in facts.gpus]
    if cards and all(card and card.nvlink for card in cards) and speed < _FASTER_THAN_PCIE:
        fix = "see whether `nvidia-smi topo -m` shows NVLink; if not, ask for another machine"
        return warned("gpu.link", f"{detail}, which is too slow for these cards' NVLink", fix)
    if cards and speed < _SLOW_LINK:
        return warned("gpu.link", f"{detail}, so the GPUs will wait for each other", SLOT_REMEDY)
    return passed(detail)


def _trouble(replies: Sequence[Reply]) -> str | None:
    """When one process meets an error, the others only run out of time."""
    answers = (answer for reply in replies for answer in reply.answers)
    said = [answer["detail"] for answer in answers if answer["outcome"] != "passed"]
    ended = sorted(replies, key=lambda reply: reply.finished.timed_out)
    return next(iter(said + [reply.problem for reply in ended if reply.problem]), None)
