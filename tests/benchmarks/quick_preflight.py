"""`preflight --quick` against cuda-doctor on the same environment, whole process each.

    python tests/benchmarks/quick_preflight.py PYTHON

PYTHON is an interpreter that has a CUDA build of torch and cuda-doctor 0.2.0.
"""

import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gpuready

ROUNDS, TARGET = 15, 6


def main(python):
    # As pip does when it installs, and did for the other side. A checkout may have no bytecode.
    compileall.compile_dir(Path(gpuready.__file__).parent, quiet=1)
    commands = {
        "gpuready": [
            Path(sys.executable).with_name("gpuready"),
            "preflight",
            "--quick",
            "--python",
            python,
        ],
        "cuda-doctor": [Path(python).with_name("cuda-doctor"), "diagnose"],
    }
    seconds = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder:  # no recipe: both look at the machine alone
        for _ in range(ROUNDS + 1):
            for name, command in commands.items():
                start = time.perf_counter()
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
                seconds[name].append(time.perf_counter() - start)
                if "torch" not in done.stdout.lower():
                    sys.exit(f"{name} did not examine torch:\n{done.stdout}{done.stderr}")
    ours, theirs = (statistics.median(times[1:]) for times in seconds.values())
    print(f"gpuready {ours:.3f} s, cuda-doctor {theirs:.3f} s: {theirs / ours:.1f} times faster")
    return int(theirs / ours < TARGET)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
