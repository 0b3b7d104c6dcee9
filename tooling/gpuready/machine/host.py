"""What the operating system says about the machine."""

from __future__ import annotations

import os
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
    module = read_kernel_file(root / "sys/module/nvidia/version") or read_kernel_file(
        root / "proc/driver/nvidia/version"
    )
    version = re.search(r"\b\d{3,}\.\d+(\.\d+)?", module)
    shm = root / "dev/shm"
    return Host(
        nvidia_devices=vendors.count(_NVIDIA),
        other_accelerator=_other_accelerator(root, vendors),
        kernel_driver=version[0] if version else None,
        in_container=_in_container(root),
        in_wsl="microsoft" in read_kernel_file(root / "proc/sys/kernel/osrelease").lower(),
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


def _in_container(root: Path) -> bool:
    return (
        (root / ".dockerenv").exists()
        or (root / "run/.containerenv").exists()
        or (root / ".singularity.d").exists()
        or bool(re.search(r"kubepods|docker|lxc", read_kernel_file(root / "proc/1/cgroup")))
        or "KUBERNETES_SERVICE_HOST" in os.environ
    )


def _memory(root: Path) -> int | None:
    limits = (
        root / "sys/fs/cgroup/memory.max",
        root / "sys/fs/cgroup/memory/memory.limit_in_bytes",
    )
    sizes = [int(text) for text in map(read_kernel_file, limits) if text.isdecimal()]
    if total := re.search(r"MemTotal:\s+(\d+) kB", read_kernel_file(root / "proc/meminfo")):
        sizes.append(int(total[1]) << 10)
    return min(sizes, default=None)
