import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpuready import __version__
from gpuready.base.files import atomic_write
from gpuready.data.split import Splitter
from gpuready.machine.target import read_setup_record, write_setup_record
from gpuready.project import Project
from gpuready.recipe.load import load
from gpuready.tasks import collection
from standins.project import chat, write_lines

USERS_TASKS = "from invoke import task\n\n@task\ndef build(c):\n    print('mine')\n"


def invoke(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "invoke", *arguments], capture_output=True, text=True
    )


@pytest.mark.parametrize("name", collection().task_names)
def test_every_command_and_flag_has_help_and_the_shared_flags(name):
    task = collection()[name]
    flags = {argument.name: argument.help for argument in task.get_arguments()}
    assert task.__doc__
    assert all(flags.values())
    assert {"config", "json"} <= set(flags)


def test_version_completion_and_typing_errors(gpuready):
    assert __version__ in gpuready("--version").out
    assert "--for-gpu" in gpuready("--complete", "--", "gpuready", "fix-torch", "--").out
    assert "did you mean preflight?" in gpuready("preflite").err
    assert "did you mean --quick?" in gpuready("preflight", "--quik").err


@pytest.mark.parametrize("name", collection().task_names)
def test_every_command_answers_help(gpuready, name):
    result = gpuready(name, "--help")
    assert (result.code, result.out.startswith(f"Usage: gpuready {name} ")) == (0, True)
    assert "--json" in result.out


def test_help_is_not_taken_for_a_positional_argument_under_invoke(gpuready):
    gpuready("init")
    done = invoke("explain", "--help")
    assert (done.returncode, "explain CODE [--flags]" in done.stdout) == (0, True)


@pytest.mark.parametrize(
    "flags",
    ["inspect --row", "train --max-steps", "train --nproc-per-node", "generate --prompt a --seed",
     "prepare --max-rejected", "preflight --for-gpu", "explain", "--command-timeout"],
)  # fmt: skip
def test_a_number_of_5000_digits_is_an_error_like_any_other(gpuready, small_project, flags):
    result = gpuready(*flags.split(), "9" * 5000)
    assert (result.code, result.err.startswith("error: "), "fix: " in result.err) == (1, True, True)


def test_dry_runs_nothing(gpuready, tmp_path):
    assert (gpuready("--dry", "init").code, list(tmp_path.iterdir())) == (0, [])


@pytest.mark.parametrize("own_guard", [False, True])
def test_init_gives_a_project_whose_gates_pass(gpuready, tmp_path, own_guard):
    if own_guard:
        write_lines(tmp_path / "training/guard.py", ["raise SystemExit"])
    assert (gpuready("init").code, gpuready("prepare", "--json").json["read"]) == (0, 120)
    report = gpuready(
        "preflight", "--quick", "--device", "cpu", "--only", "corpus,safety", "--json"
    ).json
    assert [check["status"] for check in report["checks"]] == ["pass"] * 3
    assert gpuready("init", "--json").json["written"] == []


def test_init_from_ones_own_data_has_no_example(gpuready, tmp_path):
    write_lines(tmp_path / "my: data.jsonl", map(chat, range(5)))
    assert gpuready("init", "--model", "a/b", "--data", "missing.jsonl").code == 1
    written = gpuready("init", "--model", "a/b", "--data", "my: data.jsonl", "--json").json[
        "written"
    ]
    recipe = load(tmp_path / "training/config.yaml").valid()
    assert (len(written), recipe.model.base_model, recipe.safety, recipe.corpus) == (
        3,
        "a/b",
        None,
        None,
    )
    assert gpuready("prepare", "--json").json["read"] == 5


def test_the_lines_for_an_existing_tasks_file_keep_its_tasks(gpuready, tmp_path):
    (tmp_path / "tasks.py").write_text(USERS_TASKS)
    lines = gpuready("init", "--json").json["to_add"]["tasks.py"]
    assert (tmp_path / "tasks.py").read_text() == USERS_TASKS
    (tmp_path / "tasks.py").write_text(USERS_TASKS + lines)
    assert invoke("build").stdout == "mine\n"
    assert "Fabric Manager" in invoke("explain", "driver.fabric").stdout


@pytest.mark.parametrize(
    "script", ["preflight_train", "prepare_dataset", "release_threshold", "train_qlora"]
)
def test_the_scripts_are_the_tasks(small_project, script):
    path = Path(__file__).parent.parent / f"training/{script}.py"
    small_project.set(lora={"rank": 8})
    done = subprocess.run(
        [sys.executable, path, "--config", small_project.recipe, "--json"],
        capture_output=True,
        text=True,
    )
    assert (done.returncode in (1, 2), "unknown key lora.rank" in done.stdout) == (True, True)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_leaves_nothing_half_written(gpuready, tmp_path, monkeypatch, number, code):
    write_lines(tmp_path / "raw.jsonl", map(chat, range(5)))
    monkeypatch.setattr(Splitter, "eval_rows", lambda _: signal.raise_signal(number))
    # A shell's background job starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert gpuready("prepare", "--source", "raw.jsonl", "--out", "made").code == code
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert list((tmp_path / "made").iterdir()) == []


def test_a_file_that_cannot_be_written_is_named_as_the_user_named_it(gpuready, tmp_path):
    (tmp_path / "report.xml").mkdir()
    with pytest.raises(IsADirectoryError) as raised:
        atomic_write(tmp_path / "report.xml", "")
    assert raised.value.filename == str(tmp_path / "report.xml")
    result = gpuready("preflight", "--quick", "--only", "host", "--junit", "report.xml")
    assert (result.code, result.err.startswith("error: report.xml: ")) == (1, True)


def test_a_command_that_cannot_start_leaves_no_earlier_report(gpuready, tmp_path):
    (tmp_path / "report.xml").write_text("<passed/>")
    assert gpuready("preflight", "--only", "hots", "--junit", "report.xml").code == 1
    assert not (tmp_path / "report.xml").exists()


def test_a_report_goes_through_a_pipe_or_a_link_without_replacing_it(gpuready, tmp_path):
    pipe, link = tmp_path / "pipe", tmp_path / "link"
    os.mkfifo(pipe)
    link.symlink_to("real.xml")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        for path in (pipe, link):
            gpuready("preflight", "--quick", "--only", "host", "--junit", path)
        assert ("<testsuites>" in reader.read(), pipe.is_fifo()) == (True, True)
    assert ("<testsuites>" in link.read_text(), link.is_symlink()) == (True, True)


def test_a_read_only_project_keeps_its_state_in_the_cache(small_project, tmp_path, monkeypatch):
    project = Project.find()
    write_setup_record(project, Path(sys.executable), adopted=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("os.access", lambda *_: False)  # root may write anywhere
    assert read_setup_record(project)["adopted"] is False
    write_setup_record(project, Path(sys.executable), adopted=True)
    assert read_setup_record(project)["adopted"] is True
    assert len(list(tmp_path.glob("cache/gpuready/*/setup.json"))) == 1


def test_a_session_refuses_a_back_end_other_than_its_name(gpuready):
    gpuready("init")
    nox = [sys.executable, "-m", "nox", "-s", "cpu_regression", "--", "--backend", "cuda"]
    done = subprocess.run(nox, capture_output=True, text=True)
    assert (done.returncode, "chooses the back end" in done.stderr) == (1, True)
