"""`watch`'s budget, forecasts and retries."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuready.diagnosis import budget
from gpuready.diagnosis.budget import Budget, Pacer
from gpuready.diagnosis.saver import State
from gpuready.findings import Report
from gpuready.findings.logs.progress import Progress
from gpuready.plan.checkpoints import checkpoints_in, newest_whole
from gpuready.trainers.resume import with_checkpoint
from standins import trainer_loop

LOST = "ConnectionResetError(104, 'Connection reset by peer')"
GIB = 2**30


@pytest.fixture
def watch(gpuready, tmp_path, quick_watch):
    command = trainer_loop.write(tmp_path)
    return lambda flags, *words, command=command: gpuready(
        "watch", "--json", "--log", "run.log", *flags.split(), "--", *command, *words
    )


def starts():
    return [json.loads(line) for line in Path("starts").read_text().splitlines()]


def test_a_budget_ends_the_run_once_it_has_saved(watch, gpuready, monkeypatch):
    monkeypatch.setattr(budget, "_RESERVE_SHARE", 0.5)
    monkeypatch.setattr(budget, "_EARLY_SECONDS", 0.1)
    result = watch("--max-cost 4 --price 3600")
    assert (result.code, result.json["cause"]) == (1, "run.over-budget")
    assert result.json["run"]["cost"] < 4
    assert newest_whole(Path("out"))[1].global_step > 0
    assert "the budget is 4 s and $4.00" in result.err
    assert " train --resume --max-cost 4 --price 3600 " in result.json["next"]
    assert result.json["next"].endswith("train.py")
    assert gpuready("diagnose", "run.log", "--json").json["next"] == result.json["next"]


@pytest.mark.parametrize("is_edited", [False, True])
def test_the_pace_is_compared_with_a_preflight_of_that_very_command(
    watch, gpuready, tmp_path, monkeypatch, is_edited
):
    monkeypatch.setattr(budget, "_EARLY_SECONDS", 0)
    estimated = Report("preflight", "ready", 0, "", (), extra={"estimate": {"step_seconds": 7.5}})
    monkeypatch.setattr("gpuready.checks.preflight.run_preflight", lambda _: estimated)
    command = [*trainer_loop.write(tmp_path), "--steps", "100"]
    assert gpuready("preflight", "--json", "--", *command).code == 0
    if is_edited:
        trainer_loop.write(tmp_path, f"{trainer_loop.SCRIPT}# with another batch")
    said = watch("--retries 1", command=command).err
    assert "a step takes" in said
    assert ("against an estimate of 7.5 s" in said) != is_edited


def test_a_run_with_no_trainer_is_told_to_stop_in_time(watch):
    script = (
        "import signal, time\nsignal.signal(15, lambda *_: exit(print('saved')))\ntime.sleep(60)"
    )
    result = watch("--max-hours 0.0004", command=[sys.executable, "-c", script])
    assert (result.code, result.json["cause"]) == (1, "run.over-budget")
    assert "saved\n" in Path("run.log").read_text()
    assert result.json["next"] is None


def test_a_run_within_its_budget_is_left_alone(watch, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("print('their own')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    result = watch("--max-hours 1", "--steps", "5")
    assert (result.code, checkpoints_in(Path("out"))) == (0, [Path("out/checkpoint-5")])
    assert "their own" in result.err


@pytest.mark.parametrize("flags", ["--max-cost 5", "--max-hours 0", "--price nan", "--retries -1"])
def test_a_bad_limit_starts_nothing(watch, flags):
    assert watch(flags).code == 1
    assert not Path("starts").exists()


def test_a_lost_connection_is_resumed_from_the_newest_whole_checkpoint(watch):
    Path("out/checkpoint-6").mkdir(parents=True)
    result = watch("--retries 2", "--steps", "8", "--every", "2", "--fail", "5", LOST)
    assert result.code == 0, result.err
    assert starts()[1][-2:] == ["--resume_from_checkpoint", "out/checkpoint-4"]
    assert Path("out/_gpuready/torn-1/checkpoint-6").is_dir()
    assert len(result.json["earlier"]) == 1


@pytest.mark.parametrize(
    ("failures", "count", "said"),
    [
        ([3, "RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')"], 1, "happen again"),
        ([3, "KeyError('text')"], 1, "happen again"),
        ([3, LOST, 3, LOST], 2, "at the same step"),
        ([3, LOST, 5, LOST, 7, LOST], 3, "retry 2 of 2"),
    ],
)
def test_what_would_repeat_is_not_retried(watch, failures, count, said):
    pairs = zip(failures[::2], failures[1::2], strict=True)
    words = [word for step, error in pairs for word in ("--fail", step, error)]
    result = watch("--retries 2", "--steps", "8", "--every", "2", *words)
    assert (result.code, len(starts())) == (1, count)
    assert said in result.err


@pytest.mark.parametrize(
    ("comment", "said"), [("", "cannot be told"), ("# resumes", "began again")]
)
def test_a_script_that_cannot_resume_keeps_its_checkpoints(watch, tmp_path, comment, said):
    flags = '"--resume_from_checkpoint", "--resume-from-checkpoint"'
    trainer_loop.write(tmp_path, trainer_loop.SCRIPT.replace(flags, '"--other"') + comment)
    result = watch("--retries 1", "--steps", "8", "--every", "2", "--fail", "3", LOST)
    assert (result.code, checkpoints_in(Path("out"))) == (1, [Path("out/checkpoint-2")])
    assert said in result.err
    assert (result.json["cause"] == "run.cannot-resume") == bool(comment)


@pytest.mark.parametrize(
    ("command", "added"),
    [
        ("axolotl train a.yml", "--resume-from-checkpoint=o/c 1"),
        ("accelerate launch -m axolotl.cli.train a.yml", "--resume-from-checkpoint=o/c 1"),
        ("llamafactory-cli train a.yaml", r'resume_from_checkpoint="o/c\x201"'),
        ("llamafactory-cli train --stage sft", "o/c 1"),
        ("trl sft --config a.yaml", "o/c 1"),
        ("python parsed.py", "o/c 1"),
        ("python ignores.py", None),
        ("bash run.sh", None),
    ],
)
def test_each_program_gets_the_checkpoint_in_its_own_way(tmp_path, monkeypatch, command, added):
    monkeypatch.chdir(tmp_path)
    Path("ignores.py").write_text(parser := "args = HfArgumentParser(TrainingArguments)\n")
    Path("parsed.py").write_text(f"{parser}trainer.train(args.resume_from_checkpoint)")
    words = with_checkpoint(command.split(), Path("o/c 1"))
    assert (words and words[-1]) == added


@pytest.fixture
def paced(tmp_path, monkeypatch):
    """Follows a run of 1,000 steps of 10 s, with that much free at each, and gives its notes."""
    clock, notes = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(budget.time, "monotonic", lambda: clock.now)

    def follow(free, seconds=None, state=None):
        pacer = Pacer(Budget(seconds, 2.0, began=0), notes.append, 8, tmp_path)
        for step, amount in enumerate(free, 1):
            clock.now = 10.0 * step
            monkeypatch.setattr(shutil, "disk_usage", lambda _, n=amount: SimpleNamespace(free=n))
            pacer.count(step, 1000)
            pacer.forecast(state)
        return notes

    return follow


def test_the_end_and_the_cost_are_said_once(paced):
    ending, warning = paced([GIB] * 30, seconds=5000)
    assert ending.startswith("a step takes 10 s, against an estimate of 8 s")
    assert ending.endswith("after 2.8 h and $5.56 in all")
    assert "about 50% of the way" in warning


@pytest.mark.parametrize(
    ("free", "fills"),
    [
        ([(200 - n) * GIB for n in range(60)], True),
        ([(2000 - n) * GIB for n in range(60)], False),
        ([100 * GIB] * 10 + [5 * GIB] * 50, False),  # a download
        ([(20 - 15 * (n % 9 == 0)) * GIB for n in range(60)], False),  # checkpoints that rotate
    ],
)
def test_a_disk_that_will_fill_is_named(paced, free, fills):
    assert any("will fill" in note for note in paced(free)) == fills


@pytest.mark.parametrize(("limit", "fills"), [(None, True), (2, False)])
def test_one_checkpoint_shows_whether_the_rest_will_fit(paced, watch, limit, fills):
    watch("", "--steps", "2")
    state = State(3, 1000, 10, "out", limit, 1, can_save=True, has_ended=False)
    assert any("499 checkpoints" in note for note in paced([10**5] * 3, state=state)) == fills


@pytest.mark.parametrize(
    ("output", "count"),
    [
        (b"\r 10%|#    | 50/500 [01:00<09:00, 1.2s/it]\r 5%|   | 1/20 [00:01<00:19]\r", (50, 500)),
        (b"step 30/900  loss 1.2\n", (30, 900)),
        (b"Epoch 1/3\nstep 30/900  loss 1.2\n", None),
        (b"\rMap:  50%|##   | 500/1000 [00:01<00:01, 400 examples/s]\r", None),
    ],
)
def test_only_a_count_of_the_whole_run_is_believed(output, count):
    (progress := Progress()).feed(output)
    assert (progress.count and progress.count[:2]) == count
