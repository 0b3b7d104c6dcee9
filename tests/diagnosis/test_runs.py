"""Where a run begins and ends, and what its log adds to a remedy. The logs are model-written."""

import json
import os

import pytest

from diagnosis.test_cause import (
    FILLER,
    FINISHED,
    OOM,
    PEER,
    TIME_LIMIT,
    TRAINING,
    crash,
    launcher,
    losses,
    out_of_memory,
    own,
)
from diagnosis.test_tracebacks import traceback
from gpuready.diagnosis.report import Context, diagnose
from gpuready.diagnosis.sources import read_logs

CUT = "run.unfinished"
SHARDS = "Loading checkpoint shards: 100%|██| 2/2 [00:04<00:00,  2.10s/it]\n"
NO_TRL = crash("ModuleNotFoundError: No module named 'trl'")
LAUNCH = "Setting OMP_NUM_THREADS environment variable for each process to be 1 in default\n"
LOOP = "step 1 loss 2.1\nstep 2 loss 1.9\n"
CAUGHT = crash("ValueError: no answer").replace("<module>", "reward")


def bar(*done, total=40, label=""):
    return (
        "".join(f"\r{label}{n * 100 // total:3}%|█ | {n}/{total} [{n:02}:00<?]" for n in done)
        + "\n"
    )


def epochs(*numbers, total=3):
    return "".join(f"Epoch {number}/{total}, loss: 1.{number + 1}\n" for number in numbers)


@pytest.fixture
def judge(tmp_path):
    def run(text):
        (tmp_path / "run.log").write_text(text, "utf-8")
        return diagnose(read_logs([str(tmp_path / "run.log")]), Context(here=False))

    return run


ENDINGS = {
    "before any step": (SHARDS + "Dataset saved to data/\n", CUT),
    "in a bar": (bar(0, 1, 2), CUT),
    "at the end of a bar": (bar(0, 20, 40), None),
    "after a bar of other work": (bar(0, 40, label="Tokenizing: "), CUT),
    "after a plain bar, before the model is loaded": (bar(0, 40) + SHARDS, CUT),
    "after an evaluation inside the training": (bar(0, 20) + bar(0, 5, total=5), CUT),
    "in a bar after the training": (TRAINING + FINISHED + bar(0, 1, 2, total=90), CUT),
    "stopped early": (bar(0, 20) + TRAINING + FINISHED + bar(20), None),
    "between epochs": (bar(0, 40, label="Epoch 1/3: "), CUT),
    "after the last epoch": (epochs(1, 2, 3), None),
    "after the last epoch, counted from zero": (epochs(0, 1, 2), None),
    "before the last epoch": (epochs(1, 2) + "Model saved\n", CUT),
    "a loop's last step": ("step 50/100 loss 2\nstep 100/100 loss 1\n", None),
    "a loop that saves at its end": (LOOP + "Saved the adapter to out\n", None),
    "a loop that saved a checkpoint": (LOOP + "Saved checkpoint-200\n", CUT),
    "a loop that saves as it goes": ((LOOP + "Model saved\n") * 2, CUT),
    "one epoch's own ending": (LOOP + "Finished training epoch 1\n", CUT),
    "a summary that names a loss": (LOOP + "Training complete\nMean loss: 2.0\n", None),
    "a test after the last step": (LOOP + "Test accuracy: 0.8\n", None),
    "one of many evaluations": ((LOOP + "Test accuracy: 0.8\n") * 2, CUT),
    "a loss of the script's own naming": ("training time: 3\nrl_loss: 0.123\n" * 2, CUT),
    "Keras": ("Epoch 2/2\n 31/983 [>.........] - ETA: 38s - loss: 0.3\nsaved\n", CUT),
    "a bar without its body": ("100% 438/438 [04:54<00:00,  1.49it/s]\n", None),
    "an error that it has outlived before": ((CAUGHT + LOOP) * 2 + CAUGHT, CUT),
    "Lightning": (LOOP + "`Trainer.fit` stopped: `max_epochs=1` reached.\n", None),
    "verl": (bar(0, 39, label="Training Progress: ") + "'Final validation metrics: {}'\n", None),
    "in Chinese": (LOOP + "训练完成\n", None),
    "a shell's echo after a Trainer that never ended": (TRAINING + "Training complete\n", CUT),
    "a shell's echo after a crash": (crash(OOM) + "Training complete\n", "run.out-of-memory"),
    "a shell's echo after a kill": (LOOP + "Killed\nTraining complete\n", "host.ram"),
    "inside a traceback at exit": (FINISHED + "Exception ignored in: f\n" + crash(""), None),
    "inside a traceback": (TRAINING + FINISHED + crash("")[:-1], CUT),
    "an error on the bar's own line": (bar(0, 1, 2)[:-1] + "ERROR: it failed\n", "run.unknown"),
    "long after a harmless error": ("ERROR: no git\n" + "a line\n" * 30, CUT),
}
RUNS = {
    "a new error after a mended one": (NO_TRL + SHARDS + crash(OOM), "run.out-of-memory"),
    "two tracebacks, and nothing else": (NO_TRL + crash("KeyError: 'a'"), "run.script-error"),
    "a new run that is cut off": (crash(OOM) + SHARDS + bar(0, 1, 2) + TRAINING, CUT),
    "a new launch that is cut off": (crash(OOM, 1) + launcher(1) + LAUNCH, CUT),
    "a new launch after a finished one": (TRAINING + FINISHED + LAUNCH, CUT),
    "a new launch that fails at once": (crash(OOM, 1) + launcher(1) + NO_TRL, "stack.missing"),
    "a cut run after a NaN one": (losses(1, "nan", "nan", "nan") + LAUNCH + SHARDS, CUT),
    "a script that opens in its own words": (
        f"Preparando o modelo base\n{crash(OOM)}Preparando o modelo base\n",
        CUT,
    ),
    "far apart": (crash(OOM) + FILLER * 4000 + LAUNCH + TRAINING * 9000, CUT),
    "a slower rank": (crash(OOM) + SHARDS + crash(PEER) + launcher(1), "run.out-of-memory"),
    "ranks that fail in turn": (
        crash(OOM) + crash("KeyError: 1") + launcher(1),
        "run.out-of-memory",
    ),
    "a bar that is drawn again": (bar(0, 5) + crash(OOM) + bar(7) + TRAINING, "run.out-of-memory"),
    "a later command that lacks the adapter": (
        crash(OOM) + SHARDS + crash("FileNotFoundError: out", first="/project/merge.py"),
        "run.out-of-memory",
    ),
    "a loss that has reached zero": ("loss: 0.0000 accuracy: 1.0000\n" * 4 + FINISHED, None),
    "Ctrl-C after a crash": (crash(OOM) + crash("KeyboardInterrupt"), "run.out-of-memory"),
    "a merge after the training": (TRAINING + FINISHED + SHARDS, None),
}


@pytest.mark.parametrize("name", ENDINGS | RUNS)
def test_the_last_run_is_judged_and_success_needs_evidence(judge, name):
    text, code = (ENDINGS | RUNS)[name]
    report = judge(text)
    assert report.cause == code
    assert bool(report.exit_code) == bool(code)


def test_earlier_failures_are_told_apart(judge):
    report = judge(NO_TRL + SHARDS + crash(OOM) + SHARDS + TRAINING + FINISHED)
    assert report.verdict == "healthy"
    earlier = [(run["cause"], run["line"]) for run in report.extra["earlier"]]
    assert earlier == [("stack.missing", 4), ("run.out-of-memory", 9)]


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({"job-9.err": crash(OOM), "job-10.out": TRAINING, "job-10.err": NO_TRL}, "stack.missing"),
        ({"first.log": crash(OOM), "again.log": TRAINING + FINISHED}, None),
        ({"rank1.log": crash(OOM), "rank0.log": TRAINING}, "run.out-of-memory"),
        ({"dmesg.log": "NVRM: Xid (PCI:0:3b): 79,\n", "train.log": TRAINING}, "gpu.unhealthy"),
    ],
    ids=range(4),
)
def test_the_newest_run_of_a_folder_is_judged(tmp_path, files, code):
    for minute, (name, text) in enumerate(files.items()):
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (0, 10**9 + 60 * minute))
    assert diagnose(read_logs([str(tmp_path)]), Context(here=False)).cause == code


BUG = traceback("KeyError: 'text'")
IPYTHON = [
    "\x1b[0;31mKeyError\x1b[0m    Traceback (most recent call last)",
    'Cell In[3], line 7\n----> 7 row["text"]\n',
    "\x1b[0;31mKeyError\x1b[0m: 'text'",
]
WRAPPED = {
    "flattened": BUG.replace("\n", " "),
    "in JSON": json.dumps({"level": "error", "message": BUG}),
    "boxed": "╭─ Traceback (most recent call last) ─╮\n│ /project/train.py:7 in <module> │\n"
    "│ ❱ 7 │ call() │\n╰──╯\nKeyError: 'text'\n",
    "grouped": '  + Exception Group Traceback (most recent call last):\n  |   File "/a.py", line 1,'
    " in <module>\n  | ExceptionGroup: tasks (1 sub-exception)\n  +-+---- 1 ----\n"
    + "".join(f"    | {line}\n" for line in BUG.splitlines()),
    "by Ray": crash("ray.exceptions.RayTaskError(KeyError): ray::main() (pid=7)")
    + BUG.partition("\n")[2],
    "by a data loader": crash("KeyError: Caught KeyError in DataLoader worker process 0.")
    + f"Original {BUG}",
}


@pytest.mark.parametrize("name", WRAPPED)
def test_the_innermost_exception_is_shown_at_the_scripts_own_line(judge, name):
    report = judge(WRAPPED[name])
    assert report.cause == "run.script-error"
    assert report.extra["evidence"]["text"].startswith("KeyError: 'text'")
    assert report.extra["evidence"]["frame"] == {"file": "/project/train.py", "line": 7}


@pytest.mark.parametrize(
    ("output", "code"),
    [
        ({"ename": "KeyError", "traceback": IPYTHON}, "run.script-error"),
        ({"data": {"text/html": ["<progress>", "[60/60 01:00, Epoch 48/60]"]}}, None),
        ({"data": {"text/html": ["<progress>", "[ 9/60 01:00 < 05:00, Epoch 0.1/1]"]}}, CUT),
    ],
    ids=range(3),
)
def test_a_notebook_is_judged_by_its_outputs(judge, output, code):
    source = {"source": ['print("CUDA out of memory")'], "outputs": []}
    report = judge(json.dumps({"cells": [source, {"outputs": [output]}]}, indent=1))
    assert report.cause == code
    assert code is None or report.extra["evidence"]["line"] == 2


def stage(function):
    return traceback(OOM, f"transformers/trainer.py {function}")


BY_A_RANK = out_of_memory(2, 1, f"Process 7 has 50.00 GiB memory in use. {own(29)}", 28, 0.5)
FRAGMENTED = out_of_memory(2, 1, own(79), 66, 12)


@pytest.mark.parametrize(
    ("text", "said", "unsaid"),
    [
        ("Gradient checkpointing enabled.\n" + crash(OOM), "is on already", "turn on"),
        (
            "--per_device_train_batch_size 8 --gradient_accumulation_steps 2\n" + crash(OOM),
            "from 8 to 4 and raise gradient_accumulation_steps to 4",
            "smaller batches",
        ),
        (
            "'per_device_train_batch_size': 1, 'load_in_4bit': True\n" + crash(OOM),
            "shorten",
            "bits",
        ),
        (stage("evaluation_loop"), "per_device_eval_batch_size", "checkpointing"),
        (stage("from_pretrained"), "4 bits", "smaller batches"),
        (crash(BY_A_RANK) + launcher(1), "LOCAL_RANK", "nvidia-smi"),
        (crash(f"{FRAGMENTED} Try expandable_segments:True to avoid it"), "expandable", "batches"),
        ("CONF=expandable_segments:True\n" + crash(FRAGMENTED), "batches", "expandable"),
        (bar(0, 1) + TIME_LIMIT, "start it again", "resume"),
        (
            "Saving model checkpoint to out/checkpoint-500\n" + TRAINING * 9000 + TIME_LIMIT,
            "resume from out/checkpoint-500",
            "again",
        ),
        ("bf16=True\n" + losses(1, "nan"), "learning rate", "fp16"),
        (
            "Transformers: 4.40.2.\n" + crash("ValueError: does not recognize this architecture"),
            "the log shows transformers 4.40.2",
            "{",
        ),
    ],
    ids=range(12),
)
def test_the_remedy_uses_what_the_log_says(judge, text, said, unsaid):
    fix = judge(text).checks[0].fix
    assert said in fix
    assert unsaid not in fix


def test_the_summary_does_not_say_that_less_did_not_fit_in_more(judge):
    summary = judge(crash(out_of_memory(5, 5.2, own(74), 70, 3))).summary
    assert summary == "the GPU had no piece of 5.0 GiB left in its 80.0 GiB."
