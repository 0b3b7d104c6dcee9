"""The scan never fails rows that the real trainer takes, and its lengths are near."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from standins.project import Project
from standins.row_cases import CASES, FAIL
from standins.trainers import TrainerProject

pytestmark = pytest.mark.slow
NEAR = 0.15  # of the trainer's own count of tokens


@pytest.mark.parametrize("trainer", CASES)
def test_the_scan_agrees_with_the_trainer(trainer, trainer_python, gpuready, tmp_path, monkeypatch):
    python, runs, wrong = trainer_python(trainer), {}, []
    cases = {name: case for name, case in CASES[trainer].items() if case.method != "grpo"}
    for number, (name, case) in enumerate(cases.items()):
        runs[name] = TrainerProject(Project(tmp_path / str(number)), gpuready, python, trainer, {})
        case.write(runs[name])
    script, folders = Path(__file__).with_name("real_rows.py"), [run.root for run in runs.values()]
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf-home")}
    subprocess.run([python, script, trainer, *folders], env=variables, cwd=tmp_path, check=True)
    for name, case in cases.items():
        monkeypatch.chdir((run := runs[name]).root)
        theirs = json.loads(Path("counts.json").read_text())
        method = ["--method", case.method] * (trainer == "trl")
        result = run.preflight("config.data,model.template,data", *method)
        if result.raised != (case.installed or case.raised) or case.stops != ("error" in theirs):
            wrong.append((name, result.raised, theirs))
        elif theirs.get("tokens") and FAIL not in result.raised.values() and not case.rehearsal:
            ours, stands_in = result.json["data"], result.check("data.template")["left_out"]
            error = abs(ours["tokens"] / theirs["tokens"] - 1)
            if ours["complete"] and error > NEAR * (3 if stands_in else 1):
                wrong.append((name, ours, theirs))
    assert not wrong, "\n".join(map(str, wrong))
