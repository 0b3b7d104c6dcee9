"""`watch`, around small programs and the stand-in driver."""

import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import psutil
import pytest

from gpuready.base import system
from gpuready.base.process_tree import Member
from gpuready.diagnosis import activity, roles, supervisor

HOOK = """
import json, os, sys
report = json.load(open(os.environ["GPUREADY_REPORT"]))
seen = [os.environ[f"GPUREADY_{name}"] for name in ("CAUSE", "EXIT_CODE")]
json.dump([*seen, report["cause"], *sys.argv[1:]], open("hooked", "w"))
"""
ON_EXIT = ("--on-exit", f"'{sys.executable}' -S hook.py '$HOME; a b'")
SOON = ("--stall-minutes", "0.01")
WAIT = "import os, time\nprint('ready')\nwhile not os.path.exists('go'): time.sleep(0.02)\n"


@pytest.fixture
def watch(gpuready, tmp_path, quick_watch):
    (tmp_path / "hook.py").write_text(HOOK)
    return lambda script, *flags, words=(): gpuready(*arguments(script, *flags), *words)


def arguments(script, *flags):
    return ["watch", "--log", "run.log", *flags, "--", sys.executable, "-S", "-c", script]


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
    # One write for each line, since the log takes the two streams as they come.
    script = "import os, sys; print(sys.argv[1:]); os.write(2, b'a\\rb\\n'); sys.exit(7)"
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


@pytest.mark.parametrize(
    ("script", "cause"),
    [("print('loss: nan')", "run.diverged"),
     ("import os, sys; os.system(sys.executable + ' -c \"raise MemoryError\" | cat')", "host.ram")],
)  # fmt: skip
def test_a_failed_run_never_exits_with_0(watch, script, cause):
    assert watch(script, *ON_EXIT).code == 1
    assert hooked()[:2] == [cause, "1"]


def test_with_json_stdout_holds_only_the_report(watch):
    result = watch("print('a')", "--json")
    assert (result.json, result.json["run"]["exit_code"], result.err[:2]) == (report(), 0, "a\n")


def test_a_command_that_cannot_start_still_stops_the_machine(watch, gpuready):
    result = gpuready("watch", "--log", "run.log", *ON_EXIT, "--", "./no-such-program")
    assert (result.code, hooked()[:2]) == (127, ["run.file-missing", "127"])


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
    monkeypatch.setattr(supervisor, "_GRACE_SECONDS", 0.2)
    script = "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(600)"
    assert (watch(script, *SOON).code, report()["cause"]) == (1, "run.stalled")


def test_silent_work_is_no_stall_and_without_the_flag_a_stall_only_warns(watch, monkeypatch):
    copying = "import time\nfor _ in range(24): open('a', 'w').write('a' * 99999); time.sleep(.05)"
    assert watch(copying, *SOON).code == 0
    monkeypatch.setattr(supervisor, "_IDLE_MINUTES", 0.005)
    result = watch(
        "import time\nwhile 'WARN' + 'ING' not in open('run.log').read(): time.sleep(.1)"
    )
    assert (result.code, "no output and no work" in result.err) == (0, True)


@pytest.mark.parametrize(
    ("script", "use", "cause"),
    [("import time; time.sleep(60)", 0, "run.stalled"), ("import time; time.sleep(1.5)", 100, ""),
     ("import os; os.system('sleep 1.5')", 0, "")],
)  # fmt: skip
def test_with_a_hook_only_a_run_that_is_wholly_still_is_ended(
    watch, machine, monkeypatch, script, use, cause
):
    machine.gpus({"utilization": use})
    monkeypatch.setattr(supervisor, "_IDLE_MINUTES", 0.01)
    monkeypatch.setattr(supervisor, "_DORMANT_MINUTES", 0.01)
    watch(script, *ON_EXIT)
    assert hooked()[0] == cause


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


def test_a_hang_up_ends_neither_the_run_nor_its_hook(watch):
    hook = ("--on-exit", "kill -HUP $$; echo stopping && touch stopped")
    watcher = start(WAIT, *hook, stderr=subprocess.STDOUT)
    watcher.stdout.close()
    watcher.send_signal(signal.SIGHUP)
    Path("go").touch()
    assert watcher.wait(timeout=60) == 0
    assert Path("stopped").exists()


def test_a_terminal_that_takes_nothing_holds_up_neither_the_run_nor_its_hook(watch, monkeypatch):
    ours, theirs = pty.openpty()
    termios.tcflow(theirs, termios.TCOOFF)
    impatient = (
        "import gpuready.base.tee as t, gpuready.cli as c; t._PATIENCE_SECONDS = .1; c.main()"
    )
    command = [sys.executable, "-c", impatient, *arguments("print('a' * 999999)", *ON_EXIT)]
    assert subprocess.run(command, stdout=theirs, stderr=theirs, timeout=60).returncode == 0
    assert hooked()[0] == ""
    os.close(ours), os.close(theirs)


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
    monkeypatch.setattr(activity, "_usage", lambda *_: 1 / 0)
    monkeypatch.setattr("gpuready.diagnosis.watch.read_log", None)
    result = watch(
        "import sys, time; print('a'); time.sleep(0.3); sys.exit(3)",
        *SOON,
        "--on-exit",
        "touch ended",
    )
    assert (result.code, result.out, Path("ended").exists()) == (3, "a\n", True)


@pytest.fixture
def shell(watch, gpuready):
    """Watches a shell script. What it leaves running is ended afterwards."""
    yield lambda script, *flags: gpuready(
        "watch", "--log", "run.log", *flags, "sh", "--", "-c", script
    )
    for file in Path().glob("*.pid"):
        if is_running(file.stem):
            os.kill(int(file.read_text()), signal.SIGKILL)


def is_running(name):
    pid = int(Path(f"{name}.pid").read_text())
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


TRAINER = "sh -c 'sleep 0.4; touch trained'"
AFTER_TRAINING = ("--on-exit", "mv trained stopped")
IDLER = "sh -c 'echo $$ > idler.pid; sleep 600; true'"


@pytest.mark.parametrize(
    "script",
    [f"{TRAINER} &", f"nohup {TRAINER} > out 2>&1 &", f"(env -i setsid {TRAINER} >&- 2>&- &) &"],
)
def test_the_hook_waits_for_a_trainer_wherever_it_went(shell, script):
    assert shell(script, *AFTER_TRAINING).code == 0
    assert Path("stopped").exists()


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
@pytest.mark.parametrize("server_runs", [False, True])
def test_the_hook_waits_for_a_trainer_in_tmux(shell, monkeypatch, server_runs):
    monkeypatch.setattr(supervisor, "_SETTLE_SECONDS", 0.3)
    monkeypatch.setattr(supervisor, "_SETTLE_WITH_HELPERS", 0.3)
    tmux = ["tmux", "-S", "socket", "-f", os.devnull]
    if server_runs:
        subprocess.run([*tmux, "new", "-d", "cat"], check=True)
    try:
        result = shell(f'{" ".join(tmux)} new -d "{TRAINER}; exec sh"', *AFTER_TRAINING)
    finally:
        subprocess.run([*tmux, "kill-server"])
    assert result.code == 0
    assert Path("stopped").exists()


@pytest.mark.parametrize(("then", "code"), [("&", 5), ("; true", 1)])
def test_a_failure_that_only_a_file_shows_fails_the_run(shell, then, code):
    trainer = "sh -c 'sleep 0.4; echo OSError: [Errno 28] No space left on device; exit 5'"
    assert shell(f"{trainer} > out 2>&1 {then}").code == code
    assert report()["cause"] == "host.disk"
    assert report()["evidence"]["file"] == "out"


def test_a_silent_failure_in_the_background_is_a_failure(shell):
    assert shell("sh -c 'sleep 0.4; exit 5' &").code == 5
    assert report()["verdict"] == "failed"


@pytest.mark.parametrize("helper", ["tail -f run.log", "sleep 600", "sh tensorboard --logdir ."])
def test_a_known_helper_is_left_running_and_not_waited_for(shell, monkeypatch, helper):
    monkeypatch.setattr(supervisor, "_SETTLE_WITH_HELPERS", 0.1)
    Path("tensorboard").write_text("while true; do sleep 0.1; done")
    assert shell(f"{helper} > /dev/null 2>&1 & echo $! > helper.pid", *ON_EXIT).code == 0
    assert hooked()[0] == ""
    assert is_running("helper")


def test_a_script_that_waits_for_a_line_is_no_helper(shell, monkeypatch):
    monkeypatch.setattr(supervisor, "_SETTLE_WITH_HELPERS", 0.1)
    Path("tail").write_text("sleep 0.5; echo up")
    shell("(sh tail -f server.log | grep -q up; touch trained) &", *AFTER_TRAINING)
    assert Path("stopped").exists()


def test_an_unknown_helper_is_waited_for_until_it_has_long_been_idle(shell, monkeypatch):
    monkeypatch.setattr(supervisor, "_IDLE_MINUTES", 0.005)
    chatty = "sh -c 'echo $$ > helper.pid; while sleep 0.1; do echo 40C; done' > out 2>&1 &"
    result = shell(f"{chatty} echo loss: 1.5", *ON_EXIT)
    assert (result.code, hooked()[0]) == (0, "")
    assert "no longer waiting for sh" in result.err


@pytest.mark.parametrize(
    ("then", "code"), [("", 1), ("wait", 1), ("echo Training complete", 0), ("exit 7", 7)]
)
def test_a_stall_ends_processes_that_left_the_group(shell, then, code):
    assert shell(f"env -i setsid {IDLER} > /dev/null 2>&1 & {then}", *SOON).code == code
    assert (report()["cause"] == "run.stalled") == (code == 1)
    assert not is_running("idler")


def test_output_to_a_file_of_its_own_is_no_stall(shell):
    slow = "sh -c 'for n in 1 2 3 4 5 6 7 8 9 10 11 12; do echo $n; sleep 0.1; done'"
    assert shell(f"setsid {slow} > out &", *SOON).code == 0


@pytest.mark.parametrize(
    ("number", "then"), [(signal.SIGTERM, "wait"), (signal.SIGTERM, ""), (signal.SIGINT, "wait")]
)
def test_a_signal_reaches_a_trainer_in_another_session(shell, number, then):
    script = f"setsid {IDLER} & echo ready; {then}"
    watcher = start(f"import os; os.execvp('sh', ['sh', '-c', {script!r}])")
    wait_until(Path("idler.pid").exists)
    watcher.send_signal(number)
    watcher.communicate(timeout=60)
    assert watcher.returncode == 128 + number
    assert not is_running("idler")


@pytest.mark.parametrize(("new_session", "told"), [(True, False), (False, True)])
def test_a_launchers_ranks_are_not_told_twice(new_session, told):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=new_session) as child:
        rank = Member(psutil.Process(child.pid), ["python", "train.py"])
        launcher = Member(psutil.Process(), ["python", "/env/bin/accelerate", "launch"], [rank])
        assert (rank in roles.to_be_told([launcher])) == told


@pytest.mark.parametrize(
    ("command", "works"),
    [("python -m tensorboard.main --logdir .", False), ("nvidia-smi --query-gpu=name -l 1", False),
     ("python train.py --report_to tensorboard", True), ("python tensorboard_train.py", True),
     ("bash -lc 'tensorboard --logdir . & python train.py'", True), ("tail -f a --pid 1", True)],
)  # fmt: skip
def test_only_a_helpers_own_command_line_makes_it_one(command, works):
    assert bool(roles.workers([Member(psutil.Process(), shlex.split(command))])) == works


NAN = "for n in range({}): print(dict(loss=0.0, grad_norm=float('nan')))\n"


@pytest.mark.parametrize("redirection", ["", "> out"])
def test_a_loss_that_stays_nan_ends_the_run(shell, redirection):
    Path("train.py").write_text(f"{NAN.format(20)}{WAIT}")
    assert shell(f"'{sys.executable}' -S train.py {redirection}", *ON_EXIT).code == 1
    assert hooked()[:2] == ["run.diverged", "1"]


def test_keep_going_lets_it_run_to_its_end_and_still_fails_it(watch):
    wait = "while 'WARN' + 'ING' not in open('run.log').read(): pass\nopen('finished', 'w')"
    assert watch(NAN.format(25) + wait, "--keep-going").code == 1
    assert Path("finished").exists()


def test_two_watches_given_one_log_keep_apart(watch):
    first = start(WAIT)
    result = watch("raise MemoryError", *ON_EXIT)
    Path("go").touch()
    first.communicate(timeout=60)
    assert "this one's log is run-2.log" in result.err
    assert hooked()[2] == "host.ram"
    assert "MemoryError" not in Path("run.log").read_text()
    assert report()["cause"] is None


def test_a_default_log_is_always_new(watch, gpuready, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "watch-now.log")
    for _ in range(2):
        gpuready("watch", "true")
    assert len(list(Path().glob("watch-now*.log.report.json"))) == 2


def test_the_hook_is_a_line_for_the_shell_and_the_log_stays_text(watch, monkeypatch):
    monkeypatch.setenv("POD", "abc")
    monkeypatch.setenv("MY_TOKEN", "very-private-value")
    said = "gpuready train: [host.disk] $(touch bad) very-private-value"
    quoted_twice = "sh -c 'echo $GPUREADY_SUMMARY | cat > said'"
    result = watch(
        f"print({said!r}); raise SystemExit(1)", "--on-exit", f"{quoted_twice}; touch $POD"
    )
    assert Path("abc").exists()
    assert Path("said").read_text() == "$(touch bad) REDACTED.\n"
    assert "very-private-value" not in Path("run.log.report.json").read_text() + result.err


@pytest.mark.parametrize(
    ("script", "code", "cause"), [("", 1, None), ("raise SystemExit(7)", 7, "run.unknown")]
)
def test_a_hook_that_fails_is_reported_everywhere(watch, gpuready, script, code, cause):
    result = watch(script, "--on-exit", "echo OSError: No space left on device; exit 4")
    assert result.code == code
    assert "ERROR: --on-exit exited with code 4" in result.err
    assert "ERROR: --on-exit exited with code 4" in Path("run.log").read_text()
    assert report()["checks"][-1]["id"] == "run.on-exit"
    assert gpuready("diagnose", "run.log", "--json").json["cause"] == cause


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


def test_a_monitor_that_starts_late_is_not_waited_for(watch, machine, monkeypatch):
    machine.gpus({"xid": 79})
    start = supervisor.Monitor._run
    monkeypatch.setattr(supervisor.Monitor, "_run", lambda self: (time.sleep(0.3), start(self)))
    script = "import time\nwhile 'X' + 'id' not in open('run.log').read(): time.sleep(0.05)"
    assert "we wait for" not in watch(script, "--stall-minutes", "0.1").err
