"""Where a result goes: odd streams, full disks, and files that are already there."""

import errno
import os
import resource
import subprocess
import sys

import numpy as np
import pytest

from gpuready.base.files import replacing

HOST = ("preflight", "--quick", "--only", "host.disk")
REPORT = '<?xml version="1.0"?><testsuites><testsuite name="earlier"/></testsuites>'


def run(*arguments, program="gpuready", **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.run([sys.executable, "-m", program, *arguments], **options)


@pytest.mark.parametrize("arguments", [("--help",), ("explain", "torch.arch", "--json")], ids=str)
def test_a_full_stdout_is_one_message(arguments):
    with open("/dev/full", "w", encoding="utf-8") as full:
        done = run(*arguments, stdout=full)
    assert (done.returncode, len(done.stderr.partition("error: ")[2].splitlines())) == (1, 2)
    assert "No space left on device\nfix: free some space" in done.stderr


def test_a_closed_stdout_keeps_the_exit_code(small_project):
    done = run(*HOST, "--device", "cpu", preexec_fn=lambda: os.close(1))
    assert (done.returncode, done.stderr) == (0, "")


def test_a_closed_stderr_does_not_spill_into_the_json():
    done = run("explain", "torch.arch", "--json", preexec_fn=lambda: os.close(2))
    assert (done.returncode, done.stdout[0]) == (0, "{")


def test_a_reader_that_has_gone_gets_no_complaint_and_the_file_is_still_written(small_project):
    reader, writer = os.pipe()
    os.close(reader)
    done = run(*HOST, "--junit", "r.xml", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr, os.path.exists("r.xml")) == (1, "", True)


def test_text_that_stdout_cannot_encode_is_spelt_out(small_project):
    small_project.set(lora={"ранг": 8})
    done = run("preflight", "--only", "config", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr, r"lora.\u0440" in done.stdout) == (1, "", True)


def test_a_short_write_by_numpy_gets_its_cause_and_place(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as raised, replacing(tmp_path / "a") as part:
            np.zeros(1 << 25, np.uint8).tofile(part)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(tmp_path / "a"))
    assert list(tmp_path.iterdir()) == []


def test_no_earlier_report_stays_behind_a_link(gpuready, tmp_path):
    (tmp_path / "real.xml").write_text(REPORT)
    (link := tmp_path / "link.xml").symlink_to("real.xml")
    assert gpuready("preflight", "--only", "hots", "--junit", link).code == 1
    assert (link.is_symlink(), link.exists()) == (True, False)


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1"])
def test_a_log_behind_stdout_is_only_added_to(small_project, name):
    (log := small_project.root / "log").write_text(f"{REPORT}\n")
    with log.open("a") as stdout:
        run(*HOST, "--junit", name, stdout=stdout)
    earlier, table, report = log.read_text().partition("host.disk")
    assert (earlier.startswith(REPORT), bool(table), "<testsuites>" in report) == (True,) * 3


@pytest.mark.parametrize(
    ("command", "name", "content"),
    [
        ("preflight --junit", "train.jsonl", "{}"),
        ("preflight --junit", "pom.xml", "<project><name>mine</name></project>"),
        ("regress --html", "index.html", "<!doctype html><title>Mine</title>"),
    ],
)
def test_a_report_never_replaces_what_is_no_report(gpuready, tmp_path, command, name, content):
    (tmp_path / name).write_text(content)
    assert "is not a report" in gpuready(*command.split(), name).err
    assert (tmp_path / name).read_text() == content
