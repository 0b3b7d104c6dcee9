"""What the driver's readings of an idle GPU say about its health."""

from __future__ import annotations

from collections.abc import Iterator

from gpuready.base.process import quote
from gpuready.checks.framework import check
from gpuready.findings import Finding, failed, passed, skipped, warned
from gpuready.machine.driver import Driver
from gpuready.machine.gpu import HARDWARE_HEAT, POWER_BRAKE, Gpu, slowdowns
from gpuready.plan.hardware import Hardware

REBOOT = "reboot the host; if that does not clear it, ask for another machine"
FEW_LANES = 4
SLOT_REMEDY = "ask for a machine whose GPUs have 8 or 16 lanes each"
_LOWERED_POWER = 0.9
_RECOVERY_ACTIONS = {
    1: "a reset",
    2: "a reboot of the host",
    3: "an end to its peer-to-peer traffic",
    4: "a reset once its work has ended",
}


@check("gpu.health", title="The driver reports no faults", needs=["gpu.visible"])
def health(driver: Driver, hardware: Hardware) -> Finding | list[Finding]:
    gpus = hardware.gpus
    if driver.nvml.source != "NVML" or driver.nvml.state != "ok":
        return skipped("NVML is not available")
    findings = [finding for gpu in gpus for finding in faults(gpu)]
    findings += _faults_of_the_machine(driver, gpus)
    if unread := [gpu.label for gpu in gpus if not readings(gpu) and not gpu.lost]:
        findings.append(skipped(f"the driver gives no health readings for {', '.join(unread)}"))
    if findings:
        return findings
    read = dict.fromkeys(name for gpu in gpus for name in readings(gpu))
    return passed(f"the driver reports no faults in {', '.join(read)}")


def faults(gpu: Gpu) -> Iterator[Finding]:
    # A lost GPU or a bad memory row is what the driver wants the reset for: one fault, not two.
    if gpu.lost:
        yield failed("gpu.unhealthy", f"{gpu.label} does not answer the driver", REBOOT)
    elif gpu.memory_fault:
        yield failed("gpu.unhealthy", f"{gpu.label} has {gpu.memory_fault}", REBOOT)
    elif gpu.recovery_action:
        action = _RECOVERY_ACTIONS.get(
            gpu.recovery_action, f"recovery action {gpu.recovery_action}"
        )
        yield failed("gpu.unhealthy", f"the driver says that {gpu.label} needs {action}", REBOOT)
    # The general slowdown bit is left out: any change of clock can set it for a moment.
    if causes := slowdowns((gpu.clock_reasons or 0) & (HARDWARE_HEAT | POWER_BRAKE)):
        detail = f"{gpu.label} is slowing itself down: {' and '.join(causes)}"
        yield warned("gpu.unhealthy", detail, quote(["nvidia-smi", "-q", "-d", "PERFORMANCE"]))
    limit, default = gpu.power_limit, gpu.default_power_limit
    if limit and default and limit < _LOWERED_POWER * default:
        restore = quote(["sudo", "nvidia-smi", "-i", str(gpu.index), "-pl", f"{default:.0f}"])
        yield warned(
            "gpu.throttled",
            f"{gpu.label} is held to {limit:.0f} W, and its default is {default:.0f} W",
            f"on the host, run `{restore}`, or ask for another machine",
        )
    if has_narrow_slot(gpu):
        detail = (
            f"{gpu.label} is in a PCIe x{gpu.slot_lanes} slot, which slows loading, offloading"
            " and training on several GPUs"
        )
        yield warned("gpu.link", detail, SLOT_REMEDY)


def has_narrow_slot(gpu: Gpu) -> bool:
    return gpu.on_pcie and gpu.slot_lanes is not None and gpu.slot_lanes <= FEW_LANES


def _faults_of_the_machine(driver: Driver, used: tuple[Gpu, ...]) -> Iterator[Finding]:
    every = driver.nvml.gpus
    for gpu in every:
        if gpu.lost and not any(own.lost and own.index == gpu.index for own in used):
            report = failed if driver.mask is None else warned
            yield report("gpu.unhealthy", f"GPU {gpu.index} does not answer the driver", REBOOT)
    sliced = [str(gpu.index) for gpu in every if gpu.mig]
    if driver.mask is None and sliced and any(gpu.uuid and not gpu.mig for gpu in every):
        yield warned(
            "gpu.unhealthy",
            f"MIG is on for GPU {', '.join(sliced)} and off for the rest, so a run cannot use"
            " all of them whole",
            f"on the host, run `sudo nvidia-smi -i {','.join(sliced)} -mig 0`, or name the others"
            " by UUID in CUDA_VISIBLE_DEVICES",
        )


def readings(gpu: Gpu) -> list[str]:
    """Those that this GPU gave. A GeForce has no ECC, so its silence proves nothing."""
    given = {
        "recovery state": gpu.recovery_action,
        "memory errors": gpu.uncorrected_errors,
        "slowdowns": gpu.clock_reasons,
        "power limit": gpu.power_limit and gpu.default_power_limit,
        "PCIe slot": gpu.slot_lanes if gpu.on_pcie else None,
    }
    return [name for name, value in given.items() if value is not None]
