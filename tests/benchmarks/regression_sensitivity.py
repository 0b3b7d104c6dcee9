"""Does the regression catch a 15% slowdown, and stay quiet for no change on a busy machine?"""

import argparse
import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from gpuready.engine.build import source_folder
from gpuready.machine.target import choose_target
from gpuready.project import Project
from gpuready.regression.session import regress

LAST_LINE_OF_A_STEP = "    run->stage.latencies = run->latencies;\n"
SLOWDOWN = (
    "    for (double end = start + 1.15 * (seconds_now() - start); seconds_now() < end;) {}\n"
)


@contextlib.contextmanager
def busy_loops(count):
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def tally(label, runs, judge):
    outcomes, start = Counter(), time.monotonic()
    for _ in range(runs):
        report = judge()
        outcomes[report.verdict + (f" ({report.cause})" if report.cause else "")] += 1
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    print(f"{label}: {counts}; {(time.monotonic() - start) / runs:.1f} s a run", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="an interpreter with torch and transformers")
    python = choose_target(Project.find(), parser.parse_args().python).python
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch))
        slow = Path(shutil.copytree(source_folder(), project.root / "slow"))
        code = (slow / "src/main.c").read_text()
        assert LAST_LINE_OF_A_STEP in code
        code = code.replace(LAST_LINE_OF_A_STEP, SLOWDOWN + LAST_LINE_OF_A_STEP)
        (slow / "src/main.c").write_text(code)

        def judge(**options):
            return regress(project, backend="cpu", python=python, model="tiny", **options)

        assert judge(save_baseline=True).verdict == "passed"
        judge(sources=slow)  # builds it
        tally("15% slower, quiet", 10, lambda: judge(sources=slow))
        tally("unchanged, quiet", 10, judge)
        with busy_loops(4):
            tally("unchanged, beside four busy loops", 20, judge)


if __name__ == "__main__":
    main()
