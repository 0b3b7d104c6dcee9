"""The interface of colibri's own regression tests, on its output and on our engine."""

import json
import sys

import pytest

from engine.support import logits_of
from gpuready import telemetry
from gpuready.base.errors import UserError
from gpuready.recipe import schema
from gpuready.telemetry import disk_wait_share, parse_run, run_engine, tf_agreement
from gpuready.telemetry.thresholds import Thresholds, read_thresholds
from telemetry import samples


def test_parse_run_gives_every_field():
    run = parse_run(samples.REPLAY + samples.PROF, samples.PROF_STDERR)
    assert (run["tok_s"], run["hit_pct"], run["loads_per_tok"]) == (400, 75, 4)
    assert (run["profile"]["disk"], run["profile"]["lm_head"], run["profile_sum"]) == (
        0.01,
        0.011,
        0.1,
    )
    assert (run["time_shares"]["io"], run["time_shares"]["other"]) == (0.12, -0.01)
    assert run["machine"] == {"cpu": "Some CPU", "cores": 12, "backend": "CPU"}
    assert (run["verdict"], run["config_str"]) == ("balanced", "CTX=4096 | DRAFT=0")
    assert (run["load"]["layers"], run["load"]["mtp_status"]) == (6, "absent")
    assert (run["latency"]["p99_ms"], run["expert_io"]["gb_per_s"]) == (7.5, 2.5)
    assert (run["tf_match"], run["cuda"]["enabled"]) == (None, False)
    assert run["stderr"] == samples.PROF_STDERR
    assert len(run["parsed"]) == 12


def test_parse_run_names_only_what_it_found():
    assert parse_run(samples.REPLAY)["parsed"] == {"tok_s", "hit_pct", "profile", "load"}
    nothing = parse_run("")
    assert (nothing["parsed"], nothing["tok_s"], disk_wait_share(nothing)) == (set(), None, None)


def test_parse_run_reads_the_cuda_lines():
    cuda = parse_run(samples.REPLAY + samples.CUDA_TIER, samples.CUDA_STDERR)["cuda"]
    assert (cuda["enabled"], cuda["resident_tensors"], cuda["resident_gb"]) == (True, 30, 0.5)
    assert (cuda["expert_count"], cuda["expert_gb"], cuda["calls_served"]) == (9, 0.75, 64)


def test_the_stated_share_of_disk_time_comes_before_the_computed():
    assert disk_wait_share(parse_run(samples.REPLAY + samples.PROF)) == 0.12
    assert disk_wait_share(parse_run(samples.REPLAY)) == pytest.approx(0.1)


def test_two_runs_agree_where_they_make_the_same_mistake():
    a, b = (parse_run(*samples.teacher(wrong)) for wrong in ({1: 7, 2: 7, 3: 7}, {1: 7, 2: 8}))
    assert (a["tf_match"], a["tf_mismatches"]) == ((7, 10), {1: 7, 2: 7, 3: 7})
    assert "tf_mismatches" in a["parsed"]
    assert tf_agreement(a, b, [1] * 10) == (0.8, [2, 3])


def test_runs_without_predictions_do_not_agree():
    unlisted = parse_run(samples.teacher({1: 7})[0])
    too_few = {"tf_match": (3, 3), "tf_mismatches": {}}
    for run in (parse_run(""), unlisted, too_few):
        assert tf_agreement(run, run, [1] * 10)[0] == 0


def test_thresholds_come_from_the_environment_then_the_recipe(monkeypatch):
    limits = schema.Thresholds(tiny_tok_s_floor=500, max_disk_wait_share=0.5)
    recipe = schema.Recipe(
        model=schema.Model(base_model="m"), engine=schema.Engine(thresholds=limits)
    )
    assert (telemetry.TINY_TOK_S_FLOOR, telemetry.MAX_DISK_WAIT_SHARE) == (20, 0.2)
    monkeypatch.setenv("COLI_MAX_DISK_WAIT_SHARE", "0.05")
    monkeypatch.setenv("COLI_MIN_CPU_CUDA_AGREE", "0.9")
    assert read_thresholds(recipe) == Thresholds(500, 0.05, 0.9)
    assert telemetry.MIN_CPU_CUDA_AGREEMENT == 0.9
    for text in ("most", "nan", "70"):
        monkeypatch.setenv("COLI_MIN_CPU_CUDA_AGREE", text)
        with pytest.raises(UserError, match="COLI_MIN_CPU_CUDA_AGREE"):
            read_thresholds()


def test_run_engine_passes_colibri_its_arguments_and_variables(tmp_path):
    (program := tmp_path / "colibri").write_text(
        f"#!{sys.executable}\nimport os, sys\nprint({samples.REPLAY!r})\n"
        "sys.exit(' '.join([*sys.argv[1:], os.environ['SNAP'], os.environ['REPLAY']]))"
    )
    program.chmod(0o755)
    run, finished = run_engine({"REPLAY": "yes"}, engine=program, snap="snap", cap=2, ebits=8)
    assert (run["returncode"], run["tok_s"], finished.stderr) == (1, 400, "2 8 4 snap yes\n")


@pytest.fixture
def drive(project, cpu, tiny, tmp_path, monkeypatch):
    full = list(range(1, 25))
    predictions = logits_of(cpu, "teacher", tiny.gguf("f32"), full).argmax(axis=1).tolist()
    predictions[5] += 1
    reference = {"prompt_ids": full[:8], "full_ids": full, "tf_pred": predictions}
    (tmp_path / "ref.json").write_text(json.dumps(reference))
    monkeypatch.chdir(project.root)

    def run(bits=4, cap=4, **overlay):
        overlay = {"REF": str(tmp_path / "ref.json"), **overlay}
        snap = tiny.files.folder
        return run_engine(overlay, engine=cpu.path, snap=snap, cap=cap, ebits=bits, dbits=bits)

    return run


def test_our_engine_replays_by_the_same_variables(drive):
    run, _ = drive(REPLAY="0", PROF="1", cap=8)
    assert (run["returncode"], run["hit_pct"], run["latency"]["forwards"]) == (0, 100, 16)
    assert run["parsed"] >= {"tok_s", "hit_pct", "profile", "time_shares"}
    assert run["profile"].keys() == parse_run(samples.REPLAY)["profile"].keys()
    assert run["profile_sum"] <= 16 / run["tok_s"]
    assert 0 <= disk_wait_share(run) < 1
    assert drive(REPLAY="1", cap=2)[0]["hit_pct"] < 100


def test_our_engine_is_teacher_forced_by_the_same_variables(drive):
    exact, rounded = (drive(TF="1", bits=bits)[0] for bits in (16, 4))
    assert (exact["tf_match"], list(exact["tf_mismatches"])) == ((23, 24), [5])
    assert 0.3 < tf_agreement(exact, rounded, [0] * 24)[0] < 1


def test_our_engine_generates_by_the_same_variables(drive):
    def tokens(**overlay):
        return [line for line in drive(**overlay)[1].stdout.splitlines() if '"token"' in line]

    sampled = {"PROMPT": "Hi", "NGEN": "6", "TEMP": "1"}
    assert tokens(**sampled, SEED="1") == tokens(**sampled, SEED="1") != tokens(**sampled, SEED="2")
    assert (len(tokens(**sampled, SEED="1")), len(tokens())) == (6, 16)


def test_our_cpu_build_refuses_cuda_with_exit_2(drive):
    run, _ = drive(REPLAY="1", COLI_CUDA="1", CUDA_DENSE="1")
    assert (run["returncode"], run["parsed"], run["cuda"]["enabled"]) == (2, set(), False)
    with pytest.raises(UserError, match="cannot read the reference"):
        drive(TF="1", REF="absent.json")
