"""`diagnose`, and `explain` of pasted text, at the command line."""

import gzip
import platform
import subprocess
import sys

import pytest

from diagnosis.test_cause import FINISHED, OOM, PEER, TIMEOUT, TRAINING, crash, losses


@pytest.fixture
def diagnose(gpuready, tmp_path):
    def run(text, *flags):
        (tmp_path / "run.log").write_bytes(text if isinstance(text, bytes) else text.encode())
        return gpuready("diagnose", tmp_path / "run.log", *flags)

    return run


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        (TRAINING + FINISHED, (0, "healthy", None)),
        ("Loading the model\n", (1, "failed", "run.unfinished")),
        (TRAINING, (1, "failed", "run.unfinished")),
        (crash(OOM), (1, "failed", "run.out-of-memory")),
        (crash(OOM).encode("utf-16"), (1, "failed", "run.out-of-memory")),
        (crash("RuntimeError: Numpy is not available"), (2, "failed", "torch.numpy")),
    ],
    ids=range(6),
)
def test_the_verdict_and_the_exit_code(diagnose, text, ending):
    result = diagnose(text, "--json")
    assert (result.code, result.json["verdict"], result.json["cause"]) == ending


NAN, SOUND = "{'eval_loss': nan, 'epoch': 0.5}\n", "{'eval_loss': 1.5, 'epoch': 0.9}\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TRAINING + NAN + FINISHED, "run.diverged"),
        (TRAINING + FINISHED + "  eval_loss    =   nan\n", "run.diverged"),
        (
            TRAINING + "{'eval_chat_loss': 'nan'}\n{'eval_code_loss': '1'}\n" + FINISHED,
            "run.diverged",
        ),
        (TRAINING + "Validation loss: nan\n" + FINISHED, "run.diverged"),
        (TRAINING + NAN + SOUND + FINISHED, None),
        (NAN + TRAINING * 400 + SOUND + TRAINING * 5000 + FINISHED, None),
        (TRAINING + NAN + crash(OOM), "run.out-of-memory"),
    ],
    ids=range(7),
)
def test_a_run_whose_last_eval_loss_is_nan_is_not_healthy(diagnose, text, cause):
    assert diagnose(text, "--json").json["cause"] == cause


def test_the_report_shows_the_line_and_what_followed(diagnose):
    shown = " ".join(diagnose(crash(OOM, 3) + TIMEOUT).out.split())
    assert "Cause, at run.log:4 on rank 3: torch.OutOfMemoryError" in shown
    assert "Followed, at run.log:5 on rank 0" in shown
    assert "2.0 GiB more did not fit in the 1.0 GiB that was free of 80.0 GiB" in shown


def test_nothing_in_a_log_steers_the_terminal_or_leaks(diagnose):
    text = crash(
        "ValueError: \x1b]0;t\x07\x1bc\x9b2J\x08 at https://u:SECRET@h/p <b>hf_" + "a" * 30
    )
    assert not {"\x1b", "\x9b", "\x08", "\x07"} & set(diagnose(text).out)
    page = diagnose(text, "--markdown").out
    assert ("ValueError" in page, "SECRET" in page, "aaaa" in page) == (True, False, False)


def test_a_folder_of_ranks_and_several_files(gpuready, tmp_path):
    files = {"0/0": crash("KeyError: 'old'"), "1/0": crash(PEER), "1/1": crash(OOM), "1/2": ""}
    for name, text in files.items():
        (folder := tmp_path / f"logs/attempt_{name}").mkdir(parents=True)
        (folder / "stderr.log").write_text(text)
    report = gpuready("diagnose", "logs", "--json").json
    assert (report["cause"], report["evidence"]["rank"]) == ("run.out-of-memory", 1)
    (tmp_path / "dmesg.gz").write_bytes(gzip.compress(b"NVRM: Xid (PCI:0000:3b:00): 79, pid=1\n"))
    both = gpuready("diagnose", "logs/attempt_1/0/stderr.log", "--json", "dmesg.gz")
    assert (both.code, both.json["evidence"]["file"]) == (2, "dmesg.gz")


@pytest.mark.parametrize("words", [[], ["-"], ["a b.log", "-"]])
def test_standard_input_under_invoke(gpuready, tmp_path, words):
    gpuready("init")
    (tmp_path / "a b.log").write_text(TRAINING)
    command = [sys.executable, "-m", "invoke", "diagnose", *words]
    done = subprocess.run(command, input=crash(OOM), capture_output=True, text=True)
    assert (done.returncode, "at stdin:4" in done.stdout) == (1, True)


@pytest.mark.parametrize(
    ("word", "error"),
    [("none.log", "No such file"), ("empty.log", "holds no text"), ("a.gz", "not a whole gzip"),
     ("folder", "holds no .log"), ("--jsn", "does not take --jsn")],
)  # fmt: skip
def test_what_is_no_log_is_an_error(gpuready, tmp_path, word, error):
    (tmp_path / "empty.log").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "a.gz").write_bytes(gzip.compress(TRAINING.encode())[:-9])
    result = gpuready("diagnose", word)
    assert (result.code, error in result.err) == (1, True)


def test_the_remedy_is_a_change_that_the_config_has_not_made(diagnose, small_project):
    def fix(text):
        flags = ("--config", small_project.recipe, "--json")
        return diagnose(text, *flags).check("run.log")["fix"]

    small_project.set(training={"gradient_checkpointing": True, "per_device_train_batch_size": 4})
    assert fix(crash(OOM)).startswith("set training.per_device_train_batch_size: 2 and")
    small_project.set(training={"per_device_train_batch_size": 1, "fp16": True, "bf16": False})
    small_project.set(quantization={"load_in_4bit": True})
    assert fix(crash(OOM)).startswith("set model.max_seq_length: 64;")
    assert fix(losses(1, "nan")).startswith("set training.bf16: true")


def test_the_remedy_is_in_another_trainers_keys(diagnose, small_project):
    file = small_project.root / "axolotl.yml"
    file.write_text(
        "base_model: model\nadapter: lora\nmicro_batch_size: 8\nsequence_len: 128\n"
        "gradient_checkpointing: true\ndatasets: [{path: train.jsonl, type: chat_template}]\n"
    )
    finding = diagnose(crash(OOM), "--config", file, "--json").check("run.log")
    assert finding["fix"].startswith("set micro_batch_size: 4")
    assert {"file": "axolotl.yml", "line": 3} in finding["where"]


def test_only_the_machine_that_failed_is_checked(diagnose, machine):
    machine.gpus({"lost": 1})
    hosts = (platform.node(), "another-machine")
    here, elsewhere = (diagnose(f"{TIMEOUT}  host      : {host}\n", "--json") for host in hosts)
    assert here.raised == {"run.collective-failed": "fail", "gpu.unhealthy": "fail"}
    assert elsewhere.raised == {"run.collective-failed": "fail"}
    assert diagnose(TIMEOUT, "--json", "--here").raised == here.raised


def test_explain_diagnoses_pasted_text(gpuready):
    assert gpuready("explain", "Xid 79", "--json").json["cause"] == "gpu.unhealthy"
    assert gpuready("explain", "CUDA out of memory", "--json").json["cause"] == "run.out-of-memory"
    assert "names no cause by itself" in " ".join(gpuready("explain", "Xid 63").out.split())
    assert "nor an error that we know" in gpuready("explain", "it broke").err
    assert "did you mean torch.arch" in gpuready("explain", "torch.arhc").err
