"""Does the driver work? No torch wheel can fix what is found here."""

from __future__ import annotations

from pathlib import Path

from gpuready.base.process import Command
from gpuready.checks.framework import check
from gpuready.checks.gpu import mask_hides_all
from gpuready.checks.health import REBOOT
from gpuready.findings import Finding, failed, passed, warned
from gpuready.machine import library_path
from gpuready.machine.driver import TIMEOUT_VARIABLE, Driver, timeout
from gpuready.machine.gpu import Answer
from gpuready.machine.host import Host

_NVML_NO_PERMISSION, _NVML_NOT_LOADED, _NVML_GPU_LOST = 4, 9, 15
_NVML_BLOCKED, _NVML_MISMATCH, _NVML_UNKNOWN = 17, 18, 999
_NAMES_ITS_CAUSE = (802, 803, 804)  # CUDA errors that say more than NVML's would

_RECREATE = "create the container again, with `--gpus all`"
_WINDOWS = (
    "update NVIDIA's driver in Windows (install none in WSL), then run `wsl --shutdown` there"
)


@check("driver.status", title="The driver works", needs=["gpu.present"])
def status(driver: Driver, host: Host) -> Finding:
    return diagnose(driver, host)


def diagnose(driver: Driver, host: Host) -> Finding:
    nvml, cuda = driver.nvml, driver.cuda
    for answer in (nvml, cuda):
        if answer.state == "hung":
            detail = f"{answer.source} gave no answer in {timeout():g} seconds"
            fix = (
                f"GPUs without persistence mode wake slowly, so run again with {TIMEOUT_VARIABLE}"
                f"={5 * timeout():g}; if there is still no answer, {REBOOT}"
            )
            return failed("driver.unresponsive", detail, fix)
    if nvml.error == _NVML_MISMATCH:
        return _mismatch(host)
    if cuda.state == "ok" and not cuda.gpus and driver.mask is None:
        return _no_device(driver, host)
    if cuda.state == "ok" or (nvml.state != "error" and mask_hides_all(driver)):
        return _working(driver, host)
    if nvml.state == "error" and cuda.error not in _NAMES_ITS_CAUSE:
        return _nvml_failed(nvml, host)
    if cuda.state == "absent":
        return _no_libcuda(driver, host)
    if cuda.state == "crashed":
        return failed("driver.unresponsive", "libcuda crashed when it was started", REBOOT)
    return _cuda_failed(driver, host)


def _working(driver: Driver, host: Host) -> Finding:
    version = driver.version or host.kernel_driver or "of unknown version"
    detail = f"driver {version} runs CUDA {driver.cuda.version}"
    if "compat" in Path(driver.cuda.path or "").parts:
        detail += ", through forward-compatibility libraries"
    if driver.nvml.state == "error":
        detail += f", but NVML fails with error {driver.nvml.error}, and NCCL needs it"
        return warned("driver.unresponsive", detail, _RECREATE if host.in_container else REBOOT)
    return passed(detail)


def _on_host(host: Host, command: str) -> str:
    if host.in_wsl:
        return _WINDOWS
    return (
        f"on the host, run `{command}`, or ask for another machine"
        if host.in_container
        else Command(command)
    )


def _mismatch(host: Host) -> Finding:
    loaded = f"kernel module {host.kernel_driver}" if host.kernel_driver else "the kernel module"
    detail = f"the driver's libraries do not match {loaded}, as after an upgrade with no reboot"
    return failed("driver.library-mismatch", detail, _on_host(host, "sudo reboot"))


def _nvml_failed(nvml: Answer, host: Host) -> Finding:
    said = f"{nvml.source} error {nvml.error}"
    if nvml.error == _NVML_NOT_LOADED:
        detail = f"NVIDIA's libraries are installed, but the kernel driver is not loaded ({said})"
        detail += "" if host.nvidia_devices else "; the PCI bus shows no NVIDIA GPU either"
        return failed("driver.not-loaded", detail, _on_host(host, "sudo modprobe nvidia"))
    if nvml.error == _NVML_GPU_LOST:
        return failed("gpu.unhealthy", f"a GPU has fallen off the bus ({said})", REBOOT)
    if nvml.error in (_NVML_UNKNOWN, _NVML_BLOCKED, _NVML_NO_PERMISSION):
        detail = f"the GPU's device files are closed to us ({said}), as when a container loses them"
        outside = "; outside a container, check the permissions of /dev/nvidia*"
        fix = _RECREATE + ("" if host.in_container else outside)
        return failed("driver.container", detail, _WINDOWS if host.in_wsl else fix)
    return failed("driver.unresponsive", f"the driver fails with {said}", REBOOT)


def _no_libcuda(driver: Driver, host: Host) -> Finding:
    version = driver.version or host.kernel_driver
    if version is None:
        detail = "there is an NVIDIA GPU, but no driver is installed"
        fix = (
            "on the host, install the driver (on Ubuntu, `sudo ubuntu-drivers install`) and reboot"
        )
        return failed("driver.not-loaded", detail, _WINDOWS if host.in_wsl else fix)
    detail = f"driver {version} is loaded, but its libcuda.so.1 is not found"
    if host.in_container:
        fix = f"{_RECREATE} and NVIDIA_DRIVER_CAPABILITIES=compute,utility"
        return failed("driver.container", f"{detail} in this container", fix)
    fix = f"install the driver's compute libraries (libnvidia-compute-{version.partition('.')[0]})"
    return failed("driver.not-loaded", detail, _WINDOWS if host.in_wsl else fix)


def _cuda_failed(driver: Driver, host: Host) -> Finding:
    cuda = driver.cuda
    said = f"CUDA error {cuda.error}"
    library = cuda.path or "libcuda"
    match cuda.error:
        case 34:
            detail = f"{library} is the toolkit's stub, not the driver's library ({said})"
            return failed("driver.stub", detail, _drop_libcuda(cuda, "stubs"))
        case 802:
            version = driver.version or "the driver's version"
            detail = (
                f"NVSwitch machines need Fabric Manager {version}, and it is not ready ({said})"
            )
            start = "sudo systemctl restart nvidia-fabricmanager"
            return failed("driver.fabric", detail, _on_host(host, start))
        # If NVML matches the kernel module, this libcuda did not come from the installed driver.
        case 803 if driver.nvml.state != "ok" and "compat" not in library:
            return _mismatch(host)
        case 803 | 804:
            detail = (
                f"{library} is a forward-compatibility library for CUDA {cuda.version}, which this"
                f" GPU and driver {driver.version} do not support ({said})"
            )
            return failed("driver.compat", detail, _drop_libcuda(cuda, "compat"))
        case 999:
            detail = f"the nvidia_uvm module is missing, or broke during a suspend ({said})"
            reload = "sudo rmmod nvidia_uvm; sudo modprobe nvidia_uvm"
            return failed("driver.uvm", detail, _on_host(host, reload))
        case 100:
            return _no_device(driver, host)
        case 2 | 46 | 805:
            detail = f"the GPU is full, reserved, or behind an MPS server that is down ({said})"
            return failed("gpu.busy", detail, "stop what `nvidia-smi` shows to be using it")
        case 102:
            return failed("gpu.unhealthy", f"this vGPU has no licence ({said})", "ask its provider")
        case 214:
            return failed("gpu.unhealthy", f"the GPU has a memory fault ({said})", REBOOT)
    return failed("driver.unresponsive", f"CUDA does not start ({said})", REBOOT)


def _no_device(driver: Driver, host: Host) -> Finding:
    if any(gpu.mig for gpu in driver.nvml.gpus):
        fix = "create an instance with `nvidia-smi mig`, or have MIG turned off"
        return failed("gpu.unhealthy", "the GPU is in MIG mode, with no instance for us", fix)
    detail = "the driver is there, but offers CUDA no GPU"
    if host.in_container:
        return failed("driver.container", detail, _RECREATE)
    return failed("driver.not-loaded", detail, _on_host(host, "sudo dmesg | grep NVRM"))


def _drop_libcuda(cuda: Answer, folder_name: str) -> str:
    if cuda.path is None:
        return f"take the {folder_name} folder off LD_LIBRARY_PATH"
    if found_by := library_path.entries_offering(Path(cuda.path), "libcuda.so.1"):
        return library_path.without(found_by)
    return f"remove {Path(cuda.path).parent} from /etc/ld.so.conf.d, then run `sudo ldconfig`"
