"""Finding the root among a log's errors. The logs are model-written."""

import io
import random

import pytest

from gpuready.findings.logs import cause_in
from gpuready.findings.logs.excerpts import excerpts


def crash(error, rank=None, first="/project/train.py"):
    lines = [
        "Traceback (most recent call last):",
        f'  File "{first}", line 40, in <module>',
        "    main()",
        *error.split("\n"),
    ]
    return "".join(f"{'' if rank is None else f'[rank{rank}]: '}{line}\n" for line in lines)


def losses(*values, norm=1.0):
    return "".join(f"{{'loss': {value}, 'grad_norm': {norm}, 'epoch': 0.1}}\n" for value in values)


def out_of_memory(wanted, free, holders, allocated, unused):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {wanted} GiB. GPU 0 has a"
        f" total capacity of 80.00 GiB of which {free} GiB is free. {holders} Of the allocated"
        f" memory {allocated} GiB is allocated by PyTorch, and {unused} GiB is reserved by PyTorch"
        " but unallocated."
    )


def own(amount):
    return f"Including non-PyTorch memory, this process has {amount} GiB memory in use."


def wrapped(text, width):
    return "\n".join(text[start : start + width] for start in range(0, len(text), width))


TRAINING = losses(2.1, 1.9, 1.7)
FINISHED = "{'train_runtime': 81.2, 'train_loss': 1.8, 'epoch': 1.0}\n"
OOM = out_of_memory(2.0, 1.0, own(79.0), 77.0, 0.5)
SHARED = out_of_memory(2.0, 1.0, f"Process 7 has 50.00 GiB memory in use. {own(29)}", 28, 0.5)
TIMEOUT = "[rank0]:[E1102 03:10:00.1 ProcessGroupNCCL.cpp:616] Watchdog caught collective operation timeout\n"  # noqa: E501
PEER = "RuntimeError: Connection closed by peer [10.0.0.2]:5011"
TIME_LIMIT = "slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT 2025-01-01 DUE TO TIME LIMIT ***\n"
OLD_DRIVER = (
    "x.py:1: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old\n"
)
NCCL = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275\nLast error:\n"
LIBRARY = "/env/site-packages/bitsandbytes/cextension.py"
HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"


def launcher(code, rank=0):
    failed = f"E1102 03:10:05.1 9 api.py:869] failed (exitcode: {code}) local_rank: {rank} (pid: 7)"
    error = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "
    return f"{failed}\n{crash(error, first='/env/bin/torchrun')}"


CASES = {
    "a full card": (crash(OOM), "run.out-of-memory"),
    "a shared card": (crash(SHARED), "gpu.busy"),
    "a fragmented card": (crash(out_of_memory(2, 1, own(79), 66, 12)), "run.fragmented"),
    "a little unused on a full card": (
        crash(out_of_memory(0.02, 0.01, own(79.9), 79, 0.2)),
        "run.out-of-memory",
    ),
    "ourselves under the host's id": (
        crash(out_of_memory(2, 1, "Process 9 has 79.00 GiB memory in use.", 77, 0.5)),
        "run.out-of-memory",
    ),
    "a request that no empty card would hold": (
        crash(out_of_memory(200, 21, f"Process 7 has 30.00 GiB memory in use. {own(29)}", 28, 0.5)),
        "run.out-of-memory",
    ),
    "a shared card in the old wording": (
        crash(
            "RuntimeError: CUDA out of memory. Tried to allocate 60.00 MiB (GPU 0; 11.17 GiB total"
            " capacity; 505.96 MiB already allocated; 12.50 MiB free; 530.00 MiB reserved in total"
        ),
        "gpu.busy",
    ),
    "figures wrapped inside words": (crash(wrapped(SHARED, 61)), "gpu.busy"),
    "a message wrapped inside its pattern": (
        crash(wrapped("ValueError: Attempting to unscale FP16 gradients.", 30)),
        "config.mixed-dtypes",
    ),
    "ranks that interleave": (
        "".join(
            map(str.__add__, *(crash(e, n).splitlines(True) for n, e in enumerate((PEER, OOM))))
        ),
        "run.out-of-memory",
    ),
    "a timeout printed before its cause": (TRAINING + TIMEOUT + crash(OOM, 1), "run.out-of-memory"),
    "a timeout after a bug": (TRAINING + crash("KeyError: 'a'", 1) + TIMEOUT, "run.script-error"),
    "a hang that runs into the time limit": (TIMEOUT + TIME_LIMIT, "run.collective-failed"),
    "a timeout, and the launcher's own kill": (TIMEOUT + launcher(-9), "run.collective-failed"),
    "a timeout after a killed rank": (TIMEOUT + launcher(-9, rank=2), "host.ram"),
    "a lost peer that was killed": (crash(PEER, 0) + launcher(-9, rank=1), "host.ram"),
    "killed at the time limit": (TRAINING + "Killed\n" + TIME_LIMIT, "run.interrupted"),
    "a bug, and the scheduler's clean-up": (
        crash("KeyError: 'a'") + "slurmstepd: error: *** STEP 1.0 ON n1 CANCELLED AT 2025 ***\n",
        "run.script-error",
    ),
    "a warning behind a misleading error": (
        OLD_DRIVER + crash("ValueError: Your setup doesn't support bf16/gpu."),
        "torch.driver-too-old",
    ),
    "a warning that has nothing to do with a bug": (
        OLD_DRIVER + crash("KeyError: 'a'"),
        "run.script-error",
    ),
    "an error that a library caught, and then a bug": (
        crash("OSError: libcusparse.so.11: cannot open shared object file", first=LIBRARY)
        + crash("KeyError: 'a'"),
        "run.script-error",
    ),
    "an error that was caught, and a later end": (
        f"skipping a batch: {OOM}\n{TRAINING}{TIME_LIMIT}",
        "run.interrupted",
    ),
    "a traceback that the script printed, and a later end": (
        crash(OOM) + TRAINING + TIME_LIMIT,
        "run.interrupted",
    ),
    "a stall, although the run then wound down": (
        f"{TRAINING}gpuready watch: [run.stalled] it was ended\nTerminated\n{FINISHED}",
        "run.stalled",
    ),
    "NCCL's last error": (
        crash(f"{NCCL}Cuda failure 217 'peer access is not supported between these two devices'"),
        "gpu.no-peer-access",
    ),
    "NCCL's warning before its error": (
        "n1:7:7 [0] init.cc:5 NCCL WARN Duplicate GPU detected : rank 0 and rank 1\n" + crash(NCCL),
        "run.too-many-ranks",
    ),
    "a warning behind the script's own complaint": (
        OLD_DRIVER + crash("AssertionError: we need a GPU"),
        "torch.driver-too-old",
    ),
    "a loop that printed a traceback and went on": (
        crash(OOM) + "loss 2.1\nloss 1.9\nsaved to a\n",
        None,
    ),
    "bars alone, after a scary start": (
        f"ERROR: pip's resolver\n{OLD_DRIVER}100%|██| 30/30 [01:00<00:00]\n",
        None,
    ),
    "a failed save that was only printed": (
        TRAINING + FINISHED + "could not save: No space left on device\n",
        "host.disk",
    ),
    "NaN in the summary alone": (FINISHED.replace("1.8", "nan"), "run.diverged"),
    "NaN in a bar": (
        "".join(f"\rEpoch 0: 1%| | {n}/900 [00:01<09:00, train_loss_step=nan.0]" for n in range(4)),
        "run.diverged",
    ),
    "the cause inside a chain": (
        crash("KeyError: 'x'") + HANDLING + crash("OSError: [Errno 28] No space left on device"),
        "host.disk",
    ),
    "a message that the source only quotes": (
        "╭─── Traceback (most recent call last) ───╮\n│ /project/train.py:9 in <module> │\n"
        "│    8 │   raise OSError(\"No space left on device\") │\n╰───╯\nKeyError: 'a'\n",
        "run.script-error",
    ),
    "losses flushed after the crash": (crash(OOM, 0) + TRAINING + launcher(1), "run.out-of-memory"),
    "the whole of stdout flushed after a failed save": (
        "100%|██| 30/30 [01:00<00:00]\n" + crash("OSError: No space left") + TRAINING + FINISHED,
        "host.disk",
    ),
    "a failed save": (TRAINING + FINISHED + crash("OSError: No space left on device"), "host.disk"),
    "a restart that finished": (crash(OOM, 0) + launcher(1) + TRAINING + FINISHED, None),
    "a traceback at exit": (
        TRAINING + FINISHED + "Exception ignored in: <function f>\n" + crash("TypeError: no"),
        None,
    ),
    "errors in the training text": (f"inputs: {OOM}\nKilled\n{TRAINING}{FINISHED}", None),
    "NaN that stays": (TRAINING + losses("nan", "nan") + FINISHED, "run.diverged"),
    "NaN that passes": (losses("nan", "nan", "nan") + TRAINING + FINISHED, None),
    "NaN logged as zero": (
        TRAINING + losses("'0'", "'0'", norm="'nan'") + FINISHED,
        "run.diverged",
    ),
    "NaN long before the time limit": (losses(1, *["nan"] * 5) + TIME_LIMIT, "run.diverged"),
    "gradients that stay NaN": (TRAINING + losses(2, 2, 2, norm="nan") + FINISHED, "run.diverged"),
    "fp16 finding its scale": (losses(2, 2, 2, norm="inf") + crash(OOM), "run.out-of-memory"),
    "zero from the start": (losses(0.0, 0.0, 0.0, norm=0.0) + FINISHED, "data.truncated"),
    "zero in GRPO": (losses(0.0, -0.0, 0.0, norm=0.4) + FINISHED, None),
    "a loss too small to print": (losses(0.1, 0.001, 0.0, 0.0, 0.0, norm=0.0) + FINISHED, None),
    "an Xid behind an unknown error": (crash("ValueError: odd") + "Xid 79\n", "gpu.unhealthy"),
    "an earlier run in the same file": (
        crash(OOM) + "gpuready watch on a: python train.py\n" + TRAINING,
        None,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_root_is_found(name):
    text, code = CASES[name]
    found = cause_in(text)
    assert (found and found.code) == code


FILLER = "a line of no interest " * 10 + "\n"


def each_line(prefix, suffix=""):
    return lambda text: "".join(f"{prefix}{line}{suffix}\n" for line in text.splitlines())


@pytest.mark.parametrize(
    "change",
    [
        each_line("", "\r"),
        each_line("\x1b[31m", "\x1b[0m\x00"),
        each_line("2025-11-02T03:10:00.123456789Z "),
        each_line("\x1b[36m(worker1, rank=1, pid=812)\x1b[0m "),
        each_line("trainer-1  | "),
        each_line("10.0.0.2: "),
        lambda text: FILLER * 3_000 + text + FILLER * 3_500,
    ],
)
def test_how_a_log_was_captured_changes_nothing(change):
    cases = list(CASES.values())[:: 1 if len(change("")) < 100 else 9]
    found = [cause_in(change(text)) for text, _ in cases]
    assert [diagnosis and diagnosis.code for diagnosis in found] == [code for _, code in cases]


def test_the_line_its_rank_and_what_followed_are_told():
    found = cause_in(TRAINING * 20_000 + crash(OOM, 3) + TIMEOUT * 2 + launcher(-6))
    assert (found.root.line.number, found.root.line.rank) == (60_004, 3)
    assert [event.code for event in found.followed] == ["run.collective-failed", "run.unknown"]


def test_what_is_kept_of_a_log_does_not_grow_with_it():
    noisy = (TRAINING + crash(OOM) + TIMEOUT).encode()
    kept = [len(excerpts(io.BytesIO(noisy * count))) for count in (2_000, 20_000)]
    assert kept[1] <= kept[0] < 40


def test_no_bytes_raise():
    chance = random.Random(0)
    pieces = [line.encode() for text, _ in CASES.values() for line in text.splitlines(True)]
    pieces += [
        b"\xff\xfe",
        b"\r",
        b"\x1b[",
        b"9" * 5000,
        b"[rank" + b"9" * 5000 + b"]:",
        b" " * 9000,
    ]
    for _ in range(150):
        text = b"".join(chance.choices(pieces, k=30)).decode(errors="surrogateescape")
        found = cause_in(text)
        assert found is None or found.meaning
