"""What is read from /proc and /sys, with a folder standing in for them."""

import os

import pytest

from gpuready.machine.host import is_network_volume, read_host, usable_cores


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("filesystem", "is_network"),
    [("fuse mfs#eu.example:9421", True), ("nfs4 server:/home", True), ("lustre mds:/a", True),
     ("ext4 /dev/vda", False), ("overlay overlay", False), ("fuseblk /dev/sda1", False),
     ("fuse.fuse-overlayfs fuse-overlayfs", False)],
)  # fmt: skip
def test_a_network_volume_is_known_by_its_filesystem(tmp_path, filesystem, is_network):
    device = tmp_path.stat().st_dev
    mounts = (
        "25 1 999:0 / /other rw - nfs server:/other rw\n"
        f"26 1 {os.major(device)}:{os.minor(device)} / /a\\040b rw shared:1 - {filesystem} rw"
    )
    write(tmp_path, {"proc/self/mountinfo": mounts})
    assert is_network_volume(tmp_path, tmp_path) == is_network


def test_free_space_on_a_network_volume_is_no_pass(gpuready, small_project, monkeypatch):
    monkeypatch.setattr("gpuready.base.system.filesystem_type", lambda *_: "nfs4")
    result = gpuready("preflight", "--quick", "--json", "--device", "cpu", "--only", "host.disk")
    assert (result.code, result.check("host.disk")["status"]) == (0, "skip")
    assert "quota is unknown" in result.json["summary"]


GIB = 2**30
SLURM = "slurm/uid_7/job_9"


@pytest.mark.parametrize(
    ("files", "gib", "cores"),
    [
        ({}, 512, 64),
        (
            {
                "proc/self/cgroup": f"0::/{SLURM}/step_0/task_0",
                f"sys/fs/cgroup/{SLURM}/memory.max": str(16 * GIB),
                f"sys/fs/cgroup/{SLURM}/cpu.max": "250000 100000",
                f"sys/fs/cgroup/{SLURM}/step_0/task_0/memory.max": "max",
                f"sys/fs/cgroup/{SLURM}/step_0/task_0/cpu.max": "max 100000",
            },
            16,
            2.5,
        ),
        (
            {
                "proc/self/cgroup": f"5:cpu,cpuacct:/{SLURM}\n4:memory:/{SLURM}/step_0\n0::/",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712",
                f"sys/fs/cgroup/memory/{SLURM}/memory.limit_in_bytes": str(16 * GIB),
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
                f"sys/fs/cgroup/cpu/{SLURM}/cpu.cfs_quota_us": "400000",
                f"sys/fs/cgroup/cpu/{SLURM}/cpu.cfs_period_us": "100000",
            },
            16,
            4,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/docker/0123abc",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": str(8 * GIB),
            },
            8,
            64,
        ),
    ],
    ids=["no limit", "slurm, v2", "slurm, v1", "docker, v1"],
)
def test_the_tightest_limit_above_this_process_counts(tmp_path, monkeypatch, files, gib, cores):
    monkeypatch.setattr("gpuready.base.system.allowed_processors", lambda: 64)
    write(tmp_path, {"proc/meminfo": f"MemTotal: {512 << 20} kB", **files})
    assert (read_host(tmp_path).memory, usable_cores(tmp_path)) == (gib * GIB, cores)
