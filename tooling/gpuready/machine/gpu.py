"""One GPU, and one source's answer about all of them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

Pair = tuple[int, int]  # a compute capability or a CUDA version: (major, minor)

# Bits of NVML's reasons for a low clock. The others, such as idling and the power cap, are normal.
HARDWARE_SLOWDOWN, SOFTWARE_HEAT, HARDWARE_HEAT, POWER_BRAKE = 0x8, 0x20, 0x40, 0x80
HARDWARE_SLOWDOWNS = HARDWARE_SLOWDOWN | HARDWARE_HEAT | POWER_BRAKE
_SLOWDOWNS = {
    HARDWARE_HEAT: "hardware thermal slowdown",
    POWER_BRAKE: "power brake",
    SOFTWARE_HEAT: "software thermal slowdown",
    HARDWARE_SLOWDOWN: "hardware slowdown",
}


def slowdowns(clock_reasons: int | None) -> list[str]:
    """The harmful reasons in the mask. One sample of "hardware slowdown" alone proves nothing."""
    mask = clock_reasons or 0
    if mask & (HARDWARE_HEAT | POWER_BRAKE):  # these set the general bit too
        mask &= ~HARDWARE_SLOWDOWN
    return [name for bit, name in _SLOWDOWNS.items() if mask & bit]


def pair(text: str) -> Pair:
    major, _, rest = text.partition(".")
    return int(major), int(rest.partition(".")[0] or 0)


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    uuid: str | None = None
    capability: Pair | None = None
    total: int | None = None  # bytes
    used: int | None = None
    compute_mode: int = 0
    pids: tuple[int, ...] = ()
    mig: bool = False
    lost: bool = False
    integrated: bool = False  # its memory is the host's
    # NVML's readings, as it gives them. None is one that this card or driver lacks.
    recovery_action: int | None = None
    uncorrected_errors: int | None = None  # since the driver started
    remap_pending: bool = False
    remap_failed: bool = False
    clock_reasons: int | None = None
    power_limit: float | None = None  # watts
    default_power_limit: float | None = None
    slot_lanes: int | None = None  # the most that the card and its slot allow
    slot_generation: int | None = None
    reserved: int = 0  # bytes that the driver keeps, which are neither used nor free

    @property
    def memory_fault(self) -> str | None:
        if self.uncorrected_errors:
            return f"{self.uncorrected_errors} uncorrected memory errors since the driver started"
        if self.remap_failed:
            return "bad memory rows that could not be remapped"
        return "bad memory that waits for a reset to be fenced off" if self.remap_pending else None

    @property
    def slowed(self) -> bool:
        return bool((self.clock_reasons or 0) & HARDWARE_SLOWDOWNS)

    @property
    def on_pcie(self) -> bool:
        """Beside a Grace CPU, data goes over NVLink-C2C, and the PCIe link may show one lane."""
        return not self.integrated and not re.search(r"\bG[HB]\d+\b", self.name)

    @property
    def free(self) -> int | None:
        return None if self.total is None else self.total - (self.used or 0) - self.reserved

    @property
    def label(self) -> str:
        return f"GPU {self.index} ({self.name})"


@dataclass(frozen=True)
class Answer:
    source: str
    state: Literal["ok", "error", "absent", "hung", "crashed"]
    error: int = 0  # NVML's code or CUDA's
    version: str | None = None  # the driver's from NVML; CUDA's from libcuda
    gpus: tuple[Gpu, ...] = ()
    path: str | None = None
