"""What becomes of the workers when gpuready is stopped, killed, or loses its terminal."""

import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from gpuready.plan.folder import RunFolder

TWO = ("--nproc-per-node", "2")
LONG = ("--max-steps", "5000")
PARENT = """
import sys
from gpuready.base import process
child = "import os, sys, time; open(sys.argv[1], 'w').write(str(os.getpid())); time.sleep(300)"
process.run([sys.executable, "-c", child, sys.argv[1]], timeout=eval(sys.argv[2]))
"""
STUCK_RANK = """
import pathlib, sys
from gpuready.base import lifeline, process
launcher = '''
import subprocess, sys
rank = subprocess.Popen(["sleep", "300"], start_new_session=True)
open(sys.argv[1], "w").write(str(rank.pid)), rank.wait()
'''
files = lifeline.StopFiles(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[1] + ".stop"))
process.run([sys.executable, "-c", launcher, sys.argv[1]], stop_files=files)
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return lambda: all(map(has_ended, processes))


@pytest.mark.parametrize("timeout", ["None", "300"])
def test_a_worker_ends_with_a_parent_that_is_killed(tmp_path, timeout):
    (file := tmp_path / "pid").touch()
    with subprocess.Popen([sys.executable, "-c", PARENT, file, timeout]) as parent:
        wait_until(lambda: file.read_text() and len(psutil.Process(parent.pid).children()) == 2)
        worker = psutil.Process(int(file.read_text()))
        parent.kill()
    wait_until(have_ended([worker]))


@pytest.mark.parametrize("flags", [(), TWO], ids=["one", "torchrun"])
def test_the_trainer_saves_and_stops_when_gpuready_is_killed(tuning, flags):
    tuning.set(training={"save_steps": 5000})
    process = tuning.start("train", *LONG, *flags)
    tuning.wait_for_step(process, 2)
    process.kill()
    process.communicate(timeout=120)  # the trainer holds the pipes until it ends
    assert len(list(tuning.output.glob("checkpoint-*"))) == 1
    assert not (tuning.output / "adapter").exists()


def test_ranks_save_although_torchrun_would_give_them_no_time(tuning, monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "0")
    tuning.set(training={"save_steps": 5000})
    process = tuning.start("train", *LONG, *TWO)
    tuning.wait_for_step(process, 2)
    process.terminate()
    assert tuning.finish(process, code=143)["steps"] == RunFolder(tuning.output).unfinished_step()
    assert "SignalException" not in (tuning.output / "train.log").read_text()


def test_a_second_ctrl_c_ends_every_rank_at_once(tmp_path):
    (file := tmp_path / "pid").touch()
    command = [sys.executable, "-c", STUCK_RANK, file]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as parent:
        wait_until(lambda: file.read_text() and len(psutil.Process(parent.pid).children()) == 2)
        rank = psutil.Process(int(file.read_text()))
        parent.send_signal(signal.SIGINT)
        wait_until((tmp_path / "pid.stop").exists)
        assert rank.is_running()
        parent.send_signal(signal.SIGINT)
    wait_until(have_ended([rank]))


@pytest.mark.slow
def test_ranks_stop_when_torchrun_itself_is_killed(tmp_path, torch_python, tuning_at, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    tuning = tuning_at(tmp_path / "project", torch_python)  # with the real tree of processes
    process = tuning.start("train", *LONG, *TWO)
    tuning.wait_for_step(process, 2)
    (torchrun,) = (child for child in psutil.Process(process.pid).children() if child.children())
    ranks = torchrun.children()
    torchrun.kill()
    assert "--resume" in tuning.finish(process, code=1)["fix"]
    wait_until(have_ended(ranks))


def test_torchrun_does_not_wait_for_other_machines_once_gpuready_is_killed(tuning):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    flags = ("--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", port)
    process = tuning.start("train", *flags)
    next(line for line in process.stderr if line.startswith("Waiting up to"))
    parent = psutil.Process(process.pid)
    wait_until(lambda: len(parent.children()) == 2)
    children = parent.children()
    process.kill()
    process.communicate()
    wait_until(have_ended(children))


def test_training_goes_on_when_its_terminal_closes(tuning):
    ours, theirs = os.openpty()
    process = subprocess.Popen(
        tuning.command("train", "--max-steps", "20"),
        cwd=tuning.root,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
    )
    os.close(theirs)
    shown = b""
    while b"Loading the model" not in shown:
        shown += os.read(ours, 4096)
    os.close(ours)
    os.killpg(process.pid, signal.SIGHUP)
    assert process.wait(timeout=120) == 0
    assert RunFolder(tuning.output).read("summary")["steps"] == 20
