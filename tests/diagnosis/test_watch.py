"""`watch`, around small programs and the stand-in driver."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpuready.base import system
from gpuready.diagnosis import activity

HOOK = """
import json, os, sys
report = json.load(open(os.environ["GPUREADY_REPORT"]))
seen = [os.environ[f"GPUREADY_{name}"] for name in ("CAUSE", "EXIT_CODE")]
json.dump([*seen, report["cause"], *sys.argv[1:]], open("hooked", "w"))
"""
ON_EXIT = ("--on-exit", f"'{sys.executable}' hook.py '$HOME; a b'")
SOON = ("--stall-minutes", "0.02")
WAIT = "import os, time\nprint('ready')\nwhile not os.path.exists('go'): time.sleep(0.02)\n"


@pytest.fixture
def watch(gpuready, tmp_path, machine):
    machine.no_gpu()
    (tmp_path / "hook.py").write_text(HOOK)
    return lambda script, *flags, words=(): gpuready(*arguments(script, *flags), *words)


def arguments(script, *flags):
    return ["watch", "--log", "run.log", *flags, "--", sys.executable, "-c", script]


def start(script, *flags, **options):
    command = [sys.executable, "-m", "gpuready", *arguments(script, *flags)]
    # A shell starts its background jobs, as these tests may be, with some signals ignored.
    options.setdefault("preexec_fn", lambda: [signal.signal(n, signal.SIG_DFL) for n in (1, 2)])
    watcher = subprocess.Popen(command, **{"stdout": subprocess.PIPE, **options})
    assert watcher.stdout is None or watcher.stdout.readline() == b"ready\n"
    return watcher


def hooked():
    return json.loads(Path("hooked").read_text()) if Path("hooked").exists() else None


def report():
    return json.loads(Path("run.log.report.json").read_text())


def test_output_arguments_and_exit_code_pass_through(watch):
    Path("run.log").write_text("mine")
    script = "import sys; print(sys.argv[1:]); print('a\\rb', file=sys.stderr); sys.exit(7)"
    result = watch(script, *ON_EXIT, words=("a b", "--help", "--", "$HOME"))
    assert (result.code, result.out) == (7, "['a b', '--help', '--', '$HOME']\n")
    assert result.err.startswith("a\rb\n")
    log = Path("run.log").read_bytes()
    assert (log.startswith(b"mine\n"), b"a\rb\n" in log, b"'--help'" in log) == (True, True, True)
    assert hooked() == ["run.unknown", "7", "run.unknown", "$HOME; a b"]


def test_a_failure_is_diagnosed_now_and_later_alike(watch, gpuready):
    result = watch("raise OSError(28, 'No space left on device')")
    assert (result.code, "[host.disk]" in result.err) == (1, True)
    assert gpuready("diagnose", "run.log", "--json").json["cause"] == "host.disk"
    assert (watch("print('Killed')", *ON_EXIT).code, hooked()[:3]) == (0, ["", "0", None])
    assert (watch("print('loss: nan')", *ON_EXIT).code, hooked()[0]) == (0, "run.diverged")


def test_with_json_stdout_holds_only_the_report(watch):
    result = watch("print('a')", "--json")
    assert (result.json, result.json["run"]["exit_code"], result.err[:2]) == (report(), 0, "a\n")


def test_a_command_that_cannot_start_still_stops_the_machine(watch, gpuready):
    result = gpuready("watch", "--log", "run.log", *ON_EXIT, "--", "./no-such-program")
    assert (result.code, hooked()[:2]) == (127, ["run.unknown", "127"])


def test_the_containers_count_tells_the_kernels_kill_from_another(watch, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "ROOT", tmp_path)
    (group := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (group / "memory.events").write_text("oom 4\noom_kill 4\n")
    count = "import os; os.write(os.open('sys/fs/cgroup/memory.events', 1), b'oom 5\\noom_kill 5')"
    assert watch(f"{count}; os.kill(os.getpid(), 9)").code == 137
    assert (report()["cause"], "killed 1 of" in report()["summary"]) == ("host.ram", True)


def test_what_it_saw_of_the_gpus_is_in_the_report(watch, machine, monkeypatch):
    machine.gpus({"xid": 48}, {"xid": 79, "utilization": 25, "used": 1024, "degrees": 91})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setattr("gpuready.diagnosis.watch._SAMPLE_SECONDS", 0.05)
    script = "import time\nwhile 'X' + 'id' not in open('run.log').read(): time.sleep(0.05)\n1 / 0"
    result = watch(script)
    assert (report()["cause"], "Xid 79" in report()["summary"]) == ("gpu.unhealthy", True)
    assert "memory 1.0 GiB, at up to 91 C; the GPUs sat idle 75%" in " ".join(result.err.split())


def test_a_stall_ends_its_own_group_only_and_gently(watch, machine):
    machine.gpus({"utilization": 100})
    script = (
        "import signal, sys\nsignal.signal(15, lambda *_: sys.exit(print('saving')))\n"
        "while True: pass"
    )
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as neighbour:
        result = watch(script, *SOON, *ON_EXIT)
        assert neighbour.poll() is None
        neighbour.communicate(b"\n")
    assert (result.code, result.out, hooked()[:2]) == (1, "saving\n", ["run.stalled", "1"])


def test_a_run_that_ignores_the_request_is_killed(watch, monkeypatch):
    monkeypatch.setattr("gpuready.diagnosis.watch._GRACE_SECONDS", 0.2)
    script = "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(600)"
    assert (watch(script, *SOON).code, report()["cause"]) == (1, "run.stalled")


def test_silent_work_is_no_stall_and_without_the_flag_a_stall_only_warns(watch, monkeypatch):
    copying = "import time\nfor _ in range(25): open('a', 'w').write('a' * 99999); time.sleep(0.1)"
    assert watch(copying, *SOON).code == 0
    monkeypatch.setattr("gpuready.diagnosis.watch._WARN_AFTER_MINUTES", 0.005)
    result = watch(
        "import time\nwhile 'WARN' + 'ING' not in open('run.log').read(): time.sleep(.3)"
    )
    assert (result.code, "no output and no work" in result.err) == (0, True)


@pytest.mark.parametrize(
    ("readings", "works"),
    [([(100, 120), (100, 122)], False), ([(0, 70), (0, 110)], False), ([(100, 600)] * 2, True),
     ([(100, 250), (100, 300)], True), ([(100, 120), (60, 120)], True)],
)  # fmt: skip
def test_a_hung_collective_is_told_from_work_by_its_power(readings, works):
    samples = [
        {"utilization": use, "power": power, "power_limit": 700, "memory_used": 1}
        for use, power in readings
    ]
    assert activity._computes(samples) is works


@pytest.mark.parametrize(
    ("number", "hook"), [(signal.SIGINT, None), (signal.SIGTERM, "run.interrupted")]
)
def test_signals_pass_through_and_only_ctrl_c_skips_the_hook(watch, number, hook):
    watcher = start(WAIT, *ON_EXIT)
    watcher.send_signal(number)
    watcher.communicate(timeout=60)
    assert (watcher.returncode, (hooked() or [None])[0]) == (128 + number, hook)


def test_the_hook_runs_although_the_terminal_was_closed(watch):
    watcher = start(WAIT, *ON_EXIT, stderr=subprocess.STDOUT)
    watcher.stdout.close()
    watcher.send_signal(signal.SIGHUP)
    assert (watcher.wait(timeout=60), hooked()[0]) == (129, "run.interrupted")


def test_the_run_outlives_its_watcher(watch):
    watcher = start(f"{WAIT}print('later')")
    watcher.kill()
    watcher.wait()
    Path("go").touch()
    assert watcher.communicate(timeout=60)[0] == b"later\n"
    assert Path("run.log").read_text().endswith("ready\nlater\n")


def test_the_run_outlives_its_screen(watch):
    watcher = start(f"{WAIT}print('a' * 999999)")
    watcher.stdout.close()
    Path("go").touch()
    assert watcher.wait(timeout=60) == 0


def test_a_log_on_a_full_disk_costs_neither_the_run_nor_its_diagnosis(watch):
    Path("run.log").symlink_to("/dev/full")
    result = watch("print('a'); raise MemoryError")
    assert (result.code, result.out, "[host.ram]" in result.err) == (1, "a\n", True)


def test_a_fault_of_the_watcher_costs_the_run_nothing(watch, monkeypatch):
    monkeypatch.setattr(activity, "_traffic", lambda: 1 / 0)
    monkeypatch.setattr("gpuready.diagnosis.watch.read_log", None)
    result = watch("print('a'); exit(3)", "--on-exit", "touch ended")
    assert (result.code, result.out, Path("ended").exists()) == (3, "a\n", True)


def test_what_the_run_leaves_behind_is_not_waited_for(watch):
    began = time.monotonic()
    left = f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {WAIT!r}])"
    assert watch(left).code == 0
    Path("go").touch()
    assert time.monotonic() - began < 60


def test_a_terminal_stays_a_terminal(watch):
    ours, theirs = pty.openpty()
    script = "import sys; print('terminals:', sys.stdout.isatty(), sys.stderr.isatty())"
    assert start(script, stdout=theirs, stderr=theirs).wait(timeout=60) == 0
    assert os.read(ours, 9999).startswith(b"terminals: True True\r\n")
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("words", "error"),
    [([], "needs a command"), (["python", "--lr", "1"], "put -- before it"),
     (["--stall-minutes", "nan", "true"], "cannot be"), (["--on-exit", "'", "true"], "quotes")],
)  # fmt: skip
def test_bad_flags_are_refused_before_the_run(gpuready, tmp_path, words, error):
    result = gpuready("watch", *words)
    assert (result.code, error in result.err, list(tmp_path.iterdir())) == (1, True, [])
