"""What is read from /proc and /sys, with a folder standing in for them."""

import os

import pytest

from gpuready.machine.host import is_network_volume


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
