"""Our counts of kept rows and trained tokens, against each real trainer's own."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from gpuready.machine.environment import Environment
from gpuready.machine.interpreter import read_interpreter
from gpuready.trainers.axolotl import rows as axolotl
from gpuready.trainers.axolotl.rows_base import TEMPLATES_FOLDER
from gpuready.trainers.llamafactory import rows_template as factory
from gpuready.trainers.source import Source
from gpuready.trainers.trl import rows_template as trl
from standins.project import Project
from standins.row_cases import CASES, CHAT, ONLY, Case, rows_of
from standins.trainers import ABSENT, TrainerProject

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
        elif theirs.get("trained_tokens") == 0 and "fail" in result.raised.values():
            continue
        elif not case.stops and not (ours.get("exact") and theirs.items() <= ours.items()):
            wrong.append((name, ours, theirs))
    assert not wrong, "\n".join(map(str, wrong))


SAMPLED = {
    "axolotl": ["template file", "long rows, cut and packed", "pretraining", "dpo"],
    "llamafactory": ["packed", "dpo", "pretraining"],
    "trl": ["packed", "a folder", "columns chosen", "dpo"],
}


@pytest.mark.parametrize("trainer", SAMPLED)
def test_the_trainer_reads_a_sample(trainer, trainer_python, gpuready, tmp_path, monkeypatch):
    python, trials = trainer_python(trainer), []
    for number, case in enumerate(CASES[trainer][name] for name in SAMPLED[trainer]):
        run = TrainerProject(Project(tmp_path / str(number)), gpuready, python, trainer, {})
        case.write(run)
        monkeypatch.chdir(run.root)
        trial = TrainerProject(Project(tmp_path / f"{number}t"), gpuready, python, trainer, {})
        (trial.root / "method").write_text(case.method)
        overrides = rows_of(run, case.method).write_sample(trial.root / "rows", 6, longest=100)
        trial.set(
            **run.settings
            | {"datasets": ABSENT}
            | {k: ABSENT if v is None else v for k, v in overrides.items()}
        )
        trial.set(eval_strategy=ABSENT)
        trials.append(trial)
    for counts in real_counts(python, trainer, trials, tmp_path):
        assert counts.get("sequences", counts.get("rows", 0)) >= 6, counts
        assert counts["eval_rows"] == 0


def source_of(name, python):
    environment = Environment(read_interpreter(python))
    return Source(environment, environment.packages[name])


def test_what_we_record_of_each_release_is_in_its_source(trainer_python):
    installed = source_of("axolotl", trainer_python("axolotl"))
    assert str(installed.version) == axolotl.AxolotlRows.release
    assert (
        sorted(p.stem for p in installed.file(TEMPLATES_FOLDER).glob("*.jinja"))
        == axolotl.TEMPLATES
    )
    assert all(
        installed.file(f"axolotl/prompt_strategies/{name}")
        or installed.file(f"axolotl/prompt_strategies/{name}.py")
        for name in axolotl.STRATEGIES
    )
    templates = factory.registered(source_of("llamafactory", trainer_python("llamafactory")))
    assert sorted(templates) == factory.NAMES
    assert [n for n in factory.NAMES if factory.takes_media(templates[n])] == factory.WITH_MEDIA
    assert [name for name, given in templates.items() if not factory.from_arguments(given)] == []
    assert sorted(trl.replacements(source_of("trl", trainer_python("trl")))) == trl.REPLACED


def test_trl_swaps_in_its_own_template(trainer_python, gpuready, tmp_path, monkeypatch):
    python = trainer_python("trl")
    template = source_of("trl", python).file("trl/chat_templates/qwen3.jinja").read_text()
    run = TrainerProject(Project(tmp_path / "run"), gpuready, python, "trl", {})
    Case(CHAT, settings=ONLY, tokenizer={"chat_template": template}).write(run)
    (theirs,) = real_counts(python, "trl", [run], tmp_path)
    monkeypatch.chdir(run.root)
    assert theirs.items() <= run.preflight("data").json["data"].items()
