"""Our counts of kept rows and trained tokens, against each real trainer's own."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from standins.project import Project
from standins.row_cases import CASES
from standins.trainers import TrainerProject

pytestmark = pytest.mark.slow
OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def real_counts(python, trainer, runs, tmp_path):
    script = Path(__file__).with_name("real_rows.py")
    variables = os.environ | OFFLINE | {"HF_HOME": str(tmp_path / "hf-home")}
    command = [python, script, trainer, *(run.root for run in runs)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-2000:]
    return [json.loads((run.root / "counts.json").read_text()) for run in runs]


@pytest.mark.parametrize("trainer", CASES)
def test_counts_equal_the_trainers(trainer, trainer_python, gpuready, tmp_path, monkeypatch):
    python, runs = trainer_python(trainer), []
    for number, case in enumerate(CASES[trainer].values()):
        runs.append(TrainerProject(Project(tmp_path / str(number)), gpuready, python, trainer, {}))
        case.write(runs[-1])
    wrong = []
    real = real_counts(python, trainer, runs, tmp_path)
    for (name, case), run, theirs in zip(CASES[trainer].items(), runs, real, strict=True):
        monkeypatch.chdir(run.root)
        only = "config.data,model.template,data"
        result = run.preflight(only, *["--method", case.method] * (trainer == "trl"))
        ours = result.json.get("data", {})
        if result.raised != (case.installed or case.raised) or case.stops != ("error" in theirs):
            wrong.append((name, result.raised, theirs))
        elif not case.stops and not (ours["exact"] and theirs.items() <= ours.items()):
            wrong.append((name, ours, theirs))
    assert not wrong, "\n".join(map(str, wrong))
