"""`diagnose` on logs of 1 GB against `grep`, and what `watch` costs beside a run.

    python tests/benchmarks/diagnose_speed.py [--megabytes N] [--rounds N]

Both read each generated log from the page cache, in turn and as whole processes. `grep` only counts
the lines that hold one of three words, as someone without `diagnose` would.

The targets are 50 MB/s in 100 MB for `diagnose`, and 1% of a core for `watch`.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))
from standins.machine import Machine, compile_driver

GPUREADY = [sys.executable, "-m", "gpuready"]
KNOWN = (Path(__file__).parents[1] / "diagnosis/messages.txt").read_bytes().splitlines()
CRASH = (
    b"[rank3]: Traceback (most recent call last):\n"
    b'[rank3]:   File "/project/train.py", line 40, in <module>\n'
    b"[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
)
TIMEOUT = b"[rank0]:[E1102 03:10:00.1 ProcessGroupNCCL.cpp:616] collective operation timeout\n"


def training(chance):
    step = chance.randrange(10**6)
    return (
        f"\r 42%|████▏     | {step}/1000000 [3:07:30<5:08:59,  3.31s/it]\r{{'loss':"
        f" {chance.uniform(0.5, 2):.4f}, 'grad_norm': {chance.random()}, 'epoch': 0.4}}\n"
        f"\x1b[32mINFO\x1b[0m node1:{step}:7 [0] NCCL INFO AllReduce: opCount {step:x}\n"
    ).encode()


def near_miss(chance):
    """The starts of known errors, in any order, so that many patterns are half matched at once."""
    return b" ".join(message[: chance.randrange(60)] for message in chance.choices(KNOWN, k=30))


# What comes before the crash, and after it.
LOGS = {
    "Losses, bars and colours": (training, lambda _: TIMEOUT),
    "An error on every line": (lambda _: CRASH, lambda _: TIMEOUT),
    "One line of pieces of known errors": (near_miss,) * 2,
    "Random bytes": (lambda chance: chance.randbytes(4096),) * 2,
}


def write(path, makers, megabytes):
    chance = random.Random(0)
    with path.open("wb") as file:
        for make, share, end in zip(makers, (0.5, 1), (b"\n" + CRASH, b""), strict=True):
            pool = b"".join(make(chance) for _ in range(3000))
            while file.tell() < share * megabytes * 1e6:
                file.write(pool)
            file.write(end)


def measure(command):
    """CPU seconds, peak megabytes and the output."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, output


def watching_cost(folder, seconds=60):
    """The share of a core that the watcher and its helpers use, once started, on the stand-in."""
    machine = Machine(folder / "machine", compile_driver(folder), pytest.MonkeyPatch())
    machine.gpus(*[{"utilization": 90}] * 8)
    run = "import time\nwhile True: print('step 1 loss 1.5'); time.sleep(0.1)"
    command = [*GPUREADY, "watch", "--log", folder / "w.log", "--", sys.executable, "-c", run]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as watcher:
        time.sleep(10)
        ours = [watcher, *(child for child in watcher.children() if run not in child.cmdline())]
        before = sum(sum(process.cpu_times()[:2]) for process in ours)
        time.sleep(seconds)
        used = sum(sum(process.cpu_times()[:2]) for process in ours) - before
        watcher.terminate()
    return used / seconds, len(ours)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "run.log")
        grep = ["env", "LC_ALL=C", "grep", "-aciE", "error|killed|nan", log]
        for name, makers in LOGS.items():
            write(log, makers, options.megabytes)
            commands = [*GPUREADY, "diagnose", "--json", log], grep
            rounds = [[measure(command) for command in commands] for _ in range(options.rounds)]
            ours, theirs = (statistics.median(r[side][0] for r in rounds) for side in (0, 1))
            print(
                f"{name}: {log.stat().st_size / 1e6 / ours:.0f} MB/s, {ours / theirs:.1f} times"
                f" grep's time, {max(r[0][1] for r in rounds):.0f} MB,"
                f" {json.loads(rounds[0][0][2])['cause']}",
                flush=True,
            )
        share, count = watching_cost(Path(folder))
        print(f"watch: {share:.2%} of a core in {count} processes")


if __name__ == "__main__":
    main()
