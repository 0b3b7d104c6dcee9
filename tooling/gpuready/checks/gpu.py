"""Is there a GPU, is it ours to use, and is it well?"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from gpuready.base import system
from gpuready.base.console import plural, size
from gpuready.base.process import Command, quote
from gpuready.checks.framework import check
from gpuready.facts.commands import Commands
from gpuready.facts.options import Options
from gpuready.findings import Finding, failed, not_applicable, passed, skipped, warned
from gpuready.machine.driver import Driver
from gpuready.machine.gpu import Gpu, dotted
from gpuready.machine.host import Host
from gpuready.plan.hardware import Hardware
from gpuready.project import Project

_STUB, _NO_DEVICE, _INVALID_DEVICE = 34, 100, 101
_EXCLUSIVE_MODES, _PROHIBITED_MODE = (1, 3), 2
_BUSY_SHARE, _FULL_SHARE, _LEAST_FREE = 0.25, 0.9, 2**30
_OTHER_ACCELERATORS = {
    "AMD": "this machine has an AMD GPU and none from NVIDIA; gpuready does not support ROCm",
    "Apple": "this is an Apple silicon Mac, which has no CUDA; gpuready does not support MPS",
    "Jetson": "this is a Jetson, which needs JetPack's own torch; its GPU is not supported",
}


@check("gpu.present", title="The machine has an NVIDIA GPU")
def present(driver: Driver, host: Host, project: Project, commands: Commands) -> Finding:
    # With a config, someone on a laptop wants it judged for the card that they will rent.
    is_laptop = not system.is_linux() and project.has_run
    flags = ("--for-gpu", "RTX 4090") if is_laptop else ("--device", "cpu")
    instead = commands.ours("preflight", *flags)
    if system.is_windows():
        return failed("gpu.none", f"checking a GPU needs Linux: {system.way_to_linux()}", instead)
    has_nvidia = bool(host.nvidia_devices or host.kernel_driver) or _shows_a_gpu(driver)
    if host.other_accelerator and (host.other_accelerator == "Jetson" or not has_nvidia):
        return failed("gpu.other-vendor", _OTHER_ACCELERATORS[host.other_accelerator], instead)
    if not has_nvidia:
        wsl = "; under WSL, a GPU appears once Windows has NVIDIA's driver" if host.in_wsl else ""
        return failed("gpu.none", f"this machine has no NVIDIA GPU{wsl}", instead)
    if gpus := driver.nvml.gpus or driver.cuda.gpus:
        return passed(_counted(map(_kind, gpus)), gist=_counted(gpu.name for gpu in gpus))
    if host.nvidia_devices:
        return passed(f"{plural(host.nvidia_devices, 'NVIDIA GPU')} on the PCI bus")
    return not_applicable("only a working driver can list the GPUs")


def _shows_a_gpu(driver: Driver) -> bool:
    """A GPU, or a driver in the kind of trouble that would hide one."""
    nvml, cuda = driver.nvml, driver.cuda
    quiet_cuda = cuda.state == "absent" or cuda.error in (_STUB, _NO_DEVICE)
    masked = cuda.error == _NO_DEVICE and driver.mask is not None and nvml.state == "absent"
    return bool(nvml.gpus) or nvml.state not in ("absent", "ok") or not quiet_cuda or masked


def _counted(kinds: Iterable[str]) -> str:
    return ", ".join(f"{n} x {kind}" for kind, n in Counter(kinds).items())


def _kind(gpu: Gpu) -> str:
    known = [size(gpu.total)] if gpu.total else []
    known += [f"capability {dotted(gpu.capability)}"] if gpu.capability else []
    return f"{gpu.name} ({', '.join(known)})" if known else gpu.name


def mask_hides_all(driver: Driver) -> bool:
    """Whether CUDA_VISIBLE_DEVICES explains why CUDA offers nothing."""
    if driver.mask is None or driver.cuda.error not in (_NO_DEVICE, _INVALID_DEVICE):
        return False
    first = driver.mask.split(",")[0].strip()
    gpus = driver.nvml.gpus
    names_one = (first.isdecimal() and int(first) < len(gpus)) or (
        first.startswith("GPU-") and sum((gpu.uuid or "").startswith(first) for gpu in gpus) == 1
    )
    return not names_one or driver.cuda.error == _INVALID_DEVICE


@check("gpu.visible", title="CUDA_VISIBLE_DEVICES selects a GPU", needs=["driver.status"])
def visible(driver: Driver) -> Finding:
    offered = len(driver.visible)
    if driver.mask is None:
        return passed(f"CUDA offers {plural(offered, 'GPU')}")
    setting = f"CUDA_VISIBLE_DEVICES={driver.mask!r}"
    count = len(driver.nvml.gpus)
    valid = (
        ""
        if not count
        else "; the only index is 0"
        if count == 1
        else f"; indices are 0 to {count - 1}"
    )
    unset = Command("unset CUDA_VISIBLE_DEVICES")
    entries = [entry.strip() for entry in driver.mask.rstrip(",").split(",")]
    if len(set(entries)) < len(entries):
        return failed("gpu.hidden", f"{setting} repeats an entry, so torch sees no GPU", unset)
    if not offered:
        return failed("gpu.hidden", f"{setting} selects no GPU{valid}", unset)
    if offered < len(entries) and entries[offered] != "-1":
        detail = (
            f"{setting} ends at {entries[offered]!r}: {offered} of {len(entries)} selected{valid}"
        )
        return warned("gpu.hidden", detail, _select(driver.visible))
    return passed(f"{setting} selects {plural(offered, 'GPU')}")


@check("gpu.free", title="No other process holds the GPU", needs=["gpu.visible"])
def free(driver: Driver, hardware: Hardware, options: Options) -> Finding:
    gpus = hardware.gpus
    findings = {gpu: finding for gpu in gpus if (finding := _occupied(gpu))}
    if not findings:
        known = [gpu.free for gpu in gpus if gpu.used is not None and gpu.free is not None]
        if len(known) < len(gpus):
            return skipped("the driver does not say how much memory is in use")
        return passed(f"{size(min(known))} free" + (" or more on each" if len(known) > 1 else ""))
    worst = min(findings.values(), key=lambda finding: finding.status != "fail")
    idle = tuple(gpu for gpu in driver.visible if not _occupied(gpu))
    if len(idle) >= (options.cluster.processes if options.cluster else 1):
        return replace(worst, fix=_select(idle))
    return worst


def _occupied(gpu: Gpu) -> Finding | None:
    holders = f"process {', '.join(map(str, gpu.pids))}" if gpu.pids else "other processes"
    stop = f"stop {holders}" + ("" if gpu.pids else ", which may be outside this container")
    if gpu.compute_mode == _PROHIBITED_MODE:
        allow = quote(["sudo", "nvidia-smi", "-i", str(gpu.index), "-c", "DEFAULT"])
        return failed("gpu.busy", f"{gpu.label} is in prohibited compute mode", allow)
    if gpu.compute_mode in _EXCLUSIVE_MODES and gpu.pids:
        return failed("gpu.busy", f"{gpu.label} is in exclusive mode, held by {holders}", stop)
    if not gpu.total or not gpu.used or gpu.used < _BUSY_SHARE * gpu.total:
        return None
    left = gpu.free or 0
    detail = (
        f"{gpu.label} has {size(left)} of {size(gpu.total)} free; the rest is held by {holders}"
    )
    full = gpu.used >= _FULL_SHARE * gpu.total or left < _LEAST_FREE
    # Beside a Grace CPU, the system keeps pages of its own in the GPU's memory.
    full &= bool(gpu.pids) or gpu.on_pcie or gpu.integrated
    return (failed if full else warned)("gpu.busy", detail, stop)


def _select(gpus: tuple[Gpu, ...]) -> Command:
    # By UUID, because CUDA may number the GPUs in another order than NVML does.
    names = ",".join(gpu.uuid[:12] if gpu.uuid else str(gpu.index) for gpu in gpus)
    return Command(f"export CUDA_VISIBLE_DEVICES={names}")
