"""What the operating system says about the machine."""

from __future__ import annotations

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from gpuready.base import system
from gpuready.base.system import read_kernel_file

_NVIDIA, _AMD = "0x10de", "0x1002"
_ACCELERATOR_CLASSES = ("0x03", "0x12")  # display controllers and processing accelerators
# Plain `fuse` is how MooseFS appears, which RunPod's volumes are.
_NETWORK_FILESYSTEMS = re.compile(
    r"nfs4?|cifs|smb3|lustre|gpfs|ceph|beegfs|wekafs|panfs|virtiofs"
    r"|fuse(\.(mfs|moosefs|juicefs|glusterfs|ceph-fuse|s3fs|gcsfuse|rclone|sshfs))?"
)


@dataclass(frozen=True)
class Host:
    nvidia_devices: int = 0  # on the PCI bus, with or without a driver
    other_accelerator: str | None = None  # "AMD", "Apple" or "Jetson"
    kernel_driver: str | None = None  # the version of the nvidia module that is loaded
    in_container: bool = False
    in_wsl: bool = False
    memory: int | None = None  # bytes, within the container's limit
    shared_memory: int | None = None


def read_host(root: Path = system.ROOT) -> Host:
    vendors = [
        read_kernel_file(device / "vendor")
        for device in (root / "sys/bus/pci/devices").glob("*")
        if read_kernel_file(device / "class").startswith(_ACCELERATOR_CLASSES)
    ]
    shm = root / "dev/shm"
    return Host(
        nvidia_devices=vendors.count(_NVIDIA),
        other_accelerator=_other_accelerator(root, vendors),
        kernel_driver=system.kernel_driver(root),
        in_container=system.in_container(root),
        in_wsl=system.in_wsl(root),
        memory=_memory(root),
        shared_memory=shutil.disk_usage(shm).total if shm.is_dir() else None,
    )


def is_network_volume(folder: Path, root: Path = system.ROOT) -> bool:
    """Such a volume reports the whole cluster's free space, whatever the user's quota is."""
    return bool(_NETWORK_FILESYSTEMS.fullmatch(system.filesystem_type(folder, root)))


def _other_accelerator(root: Path, vendors: list[str]) -> str | None:
    if (root / "etc/nv_tegra_release").exists():
        return "Jetson"
    if system.is_apple_silicon():
        return "Apple"
    return "AMD" if _AMD in vendors or (root / "dev/kfd").exists() else None


def count_device_files(root: Path = system.ROOT) -> int:
    """The GPUs that this container or machine can open."""
    return len(list((root / "dev").glob("nvidia[0-9]*")))


def _memory(root: Path) -> int | None:
    limits = [
        read_kernel_file(folder / name)
        for folder in system.cgroup_folders("memory", root)
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    sizes = [int(text) for text in limits if text.isdecimal()]
    return min(filter(None, [*sizes, system.total_memory(root)]), default=None)


def usable_cores(root: Path = system.ROOT) -> float:
    """Within the process's affinity and the container's quota."""
    cores = [float(system.allowed_processors())]
    for folder in system.cgroup_folders("cpu", root):
        version_1 = [
            read_kernel_file(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        quota, period = read_kernel_file(folder / "cpu.max").split() or version_1
        if quota.isdecimal() and period.isdecimal():  # no limit is "max" or -1
            cores.append(int(quota) / int(period))
    return min(cores)
