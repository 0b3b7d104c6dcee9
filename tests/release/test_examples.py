"""A program that follows the user docs of release 7739219 keeps working."""

import json
import shlex
import subprocess
import sys

import pytest
from invoke.parser.parser import Parser
from invoke.tasks import task

import gpuready as api
from gpuready import telemetry
from gpuready.base import process
from gpuready.engine.record import Run, Stage
from gpuready.engine.runner import Result
from gpuready.regression import other_engines
from gpuready.regression.adapter import Adapter
from gpuready.tasks import collection, words
from standins.wheels import stack_wheels, torch_wheels
from telemetry import samples

CLUSTER = (
    "--nproc-per-node 8 --nnodes 2 --node-rank 0 --master-addr node0 --master-port 29500"
    " --rdzv-backend c10d --rdzv-endpoint node0:29400 --rdzv-id job --join-timeout 60"
)
COMMANDS = [
    "init --model org/model --data chats.jsonl --columns prompt=code,completion=verdict",
    "all --train --force --device cpu --python /opt/venv --config a.yaml --set lora.r=8",
    "setup --device cuda --python /opt/venv --force",
    "fix-torch --dry-run --for-gpu H100 --for-driver 550 --config qlora.yml --device cpu",
    "fix-torch --yes --verify static --python /opt/venv --keep-version --torch 2.7.1 --undo",
    "prepare --source 'owner/name split=train[:10%]' --source reviews.csv --columns prompt=code",
    "prepare --force --max-rejected 0.1 --include-ingested --include-synthetic --json",
    "inspect --config qlora.yml --row 3 --eval --file more.jsonl",
    "threshold",
    "preflight --config qlora.yml --trainer trl --method dpo --for-gpu 'RTX 4090' --price 0.40",
    "preflight --device cpu --quick --only gpu,data.length --ignore data.duplicates --strict",
    "preflight --set lora.r=8 --python /opt/venv --verbose --json --markdown --junit a.xml",
    f"preflight {CLUSTER}",
    "explain 'Xid 79'",
    "gpu-check --seconds 600 --python /opt/venv --device cpu --markdown --junit a.xml",
    "hardware --device cpu --out records",
    "train --device cpu --max-steps 20 --resume --config qlora.yml --ignore data.length",
    f"train {CLUSTER}",
    "export --adapter outputs/run/adapter --model org/model --out a --quant q4_0 --dtype float16",
    "evaluate --adapter outputs/run/adapter --device cpu --rows 8 --tokens 8 --html a.html --json",
    "diagnose run.log --config config.yaml --here --python /opt/venv --markdown --json",
    "watch --log a.log --stall-minutes 20 --on-exit 'sudo poweroff' --config qlora.yml --json",
    "build --backend cuda --arch all",
    "generate --model org/model --quant f32 --raw --prompt Hi --tokens 8 --temperature 1 --seed 1",
    "generate --adapter outputs/run/adapter --system 'Answer in JSON.' --prompt Hi --top-p 0.9",
    "bench --model org/model --quant q4_0 --expert-mb 200 --kernels avx2",
    "regress --backend cuda --require-gpu --junit a.xml --html a.html --json",
    "regress --save-baseline --against main --model tiny --engine colibri:path/to/program",
    "telemetry run.stdout",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_its_flags(command, monkeypatch):
    name, *arguments = shlex.split(command)
    monkeypatch.setattr(words, "command_line", ["gpuready", name, *arguments])
    (parsed,) = Parser(collection().to_contexts()).parse_argv([name, *arguments])
    given = {word for word in arguments if word.startswith("--")}
    assert given - set(parsed.flag_names()) == set()


@pytest.fixture
def python(small_project, machine, environment):
    return environment.install(*torch_wheels("2.5.1+cu121"), *stack_wheels()).python


REPORT_FIELDS = {
    "python": "path reason others",
    "plan": "trainer base_model method adapter precision max_seq_length batch_size gpus steps"
    " gradient_accumulation_steps gradient_checkpointing unchecked_keys",
    "estimate": "tokens seconds range step_seconds cost basis source",
}
CHECK_FIELDS = "id status code detail fix where seconds ignored applies title blocked_by"


def missing(names, value):
    return set(names.split()) - set(value)


def test_the_report_has_its_fields(gpuready, python, small_project):
    small_project.put(2, small_project.train.read_text().splitlines()[0])
    flags = ["--quick", "--for-gpu", "RTX 4090", "--price", "0.40", "--python", python, "--json"]
    result = gpuready("preflight", *flags)
    assert missing("schema verdict exit_code cause summary next", result.json) == set()
    for part, names in REPORT_FIELDS.items():
        assert missing(names, result.json[part]) == set(), part
    duplicates = result.check("data.duplicates")
    assert missing(CHECK_FIELDS, duplicates) == set()
    assert {"file": "train.jsonl", "line": 2} in duplicates["where"]


def test_another_trainers_report_counts_the_data(gpuready, small_project):
    config = {"base_model": "model", "datasets": [{"path": "train.jsonl", "type": "chat_template"}]}
    (small_project.root / "qlora.yml").write_text(json.dumps(config | {"learning_rate": 0.001}))
    report = gpuready("preflight", "--config", "qlora.yml", "--only", "data", "--json").json
    names = "rows dropped tokens trained_tokens sequences longest eval_rows complete exact"
    assert missing(names, report["data"]) == set()


def test_a_machine_with_no_gpu_exits_2(gpuready, python, machine):
    machine.no_gpu()
    result = gpuready("preflight", "--quick", "--python", python, "--json")
    assert result.code == 2
    assert result.json["verdict"] == "no-gpu"


def test_a_command_that_cannot_start_prints_its_error(gpuready):
    assert missing("error fix exit_code", gpuready("explain", "no.such", "--json").json) == set()


def test_a_diagnosis_has_its_evidence(gpuready, tmp_path):
    (tmp_path / "train.log").write_text("torch.OutOfMemoryError: CUDA out of memory.\n")
    report = gpuready("diagnose", "train.log", "--json").json
    assert missing("cause followed", report) == set()
    assert missing("file line rank text", report["evidence"]) == set()


def test_the_preflight_is_a_function(python):
    report = api.preflight(
        python=python, quick=True, for_gpu="2x RTX 4090", set={"lora.r": 8}, nproc_per_node=2
    )
    report.exit_unless_ready()
    assert report.ready
    assert report.cause is None
    assert len(report.checks) == len(report.to_json()["checks"])


def test_a_check_of_ones_own_sees_the_facts(python, small_project):
    seen = []

    @api.check("team.rank", title="Our servers can load it", needs=["config.recipe"], after=[])
    def rank(facts: api.Facts) -> api.Finding:
        seen.extend([facts.project.root, facts.recipe.lora.r, facts.interpreter.executable])
        seen.extend([facts.on_gpu, [gpu.capability for gpu in facts.gpus]])
        return api.failed("team.rank-too-high", "high", "lower it", [api.Place("a.yaml", 3)])

    report = api.preflight(python=python, quick=True, set={"lora.r": 32}, checks=[rank])
    assert seen == [small_project.root, 32, python, True, [(8, 0)]]
    assert report.cause == "team.rank-too-high"
    assert "a.yaml:3" in str(report)
    with pytest.raises(SystemExit, match="1"):
        report.exit_unless_ready()


def test_the_other_outcomes_of_a_check_are_exported():
    outcomes = api.passed("fine"), api.warned("team.odd", "odd", "look"), api.skipped("offline")
    assert [finding.status for finding in outcomes] == ["pass", "warn", "skip"]


def test_a_tasks_file_has_our_tasks_and_its_own():
    @task
    def deploy(_):
        pass

    assert {"deploy", "preflight"} <= set(collection({"deploy": deploy}).task_names)


def test_a_noxfile_has_our_sessions(tmp_path):
    (tmp_path / "noxfile.py").write_text("from gpuready import sessions\n\nsessions.register()\n")
    nox = [sys.executable, "-m", "nox", "--list"]
    listed = subprocess.run(nox, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert {"cpu_regression", "cuda_regression", "hardware"} <= set(listed.split())


@pytest.fixture
def program(tmp_path):
    (path := tmp_path / "program").write_text(f"#!/bin/sh\ncat <<'END'\n{samples.REPLAY}END\n")
    path.chmod(0o755)
    return path


def test_colibris_test_interface(program, tmp_path):
    overlay = {"REPLAY": "1", "REF": "ref.json"}
    run, finished = telemetry.run_engine(overlay, engine=program, snap=tmp_path, cap=8)
    assert run["returncode"] == 0
    assert telemetry.disk_wait_share(run) < telemetry.MAX_DISK_WAIT_SHARE
    assert telemetry.parse_run(finished.stdout)["tok_s"] > telemetry.TINY_TOK_S_FLOOR
    forced = telemetry.parse_run(*samples.teacher({}))
    assert telemetry.tf_agreement(forced, forced, [1] * 10)[0] > telemetry.MIN_CPU_CUDA_AGREEMENT


def test_an_adapter_overrides_only_what_its_engine_can_answer(gpuready, program, monkeypatch):
    class Mine(Adapter):
        engine = "mine"

        def time(self):
            run = Run(engine="mine", decodes=(Stage(tokens=400, seconds=1, tok_s=400),))
            return Result(process.run([program]), run)

    monkeypatch.setitem(other_engines.ADAPTERS, "mine", lambda *given: Mine("model", given[-1]))
    result = gpuready("regress", "--engine", f"mine:{program}", "--json")
    assert result.check("engine.throughput")["status"] == "pass"
    assert result.check("engine.oracle")["status"] == "skip"
