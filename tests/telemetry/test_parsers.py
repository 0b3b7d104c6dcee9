import json
import random

import pytest

from engine.support import json_of
from gpuready.engine import events
from gpuready.telemetry import colibri, llamacpp, parse_run
from gpuready.telemetry.summary import describe, parse_any, read_log
from telemetry import samples


@pytest.fixture(scope="module")
def ours(cpu, tiny):
    options = {"tokens": 4, "stop": -1, "expert_slots": 2}
    return cpu.run("generate", tiny.gguf("f32"), [1, 2, 3], options).checked().finished.stdout


def test_colibri_replay_counts_only_the_wait_as_disk_time():
    run = colibri.parse(samples.REPLAY + samples.PROF, samples.PROF_STDERR)
    assert (run.problems, run.kernels, run.layers, run.experts) == ((), "avx2", 6, 16)
    stage = run.stage
    assert (stage.tokens, stage.seconds, stage.tok_s, stage.hit_rate) == (40, 0.1, 400, 0.75)
    assert list(stage.profile.values()) == [0.010, 0.030, 0.050, 0.011, -0.001]
    assert stage.disk_wait_share == pytest.approx(0.1)
    assert stage.latency_ms == {"p50": 2.1, "p90": 3.0, "p99": 7.5, "max": 9.9}


def test_colibri_prompt_has_two_profiles_and_the_older_disk_figure():
    run = colibri.parse(samples.PROMPT, samples.PROMPT_STDERR)
    (prefill,), (decode,) = run.prefills, run.decodes
    assert (prefill.tok_s, prefill.profile["disk_wait"]) == (20, 0.410)
    assert (decode.tok_s, decode.profile["disk_wait"], decode.hit_rate) == (30, 0.010, 0.9)
    assert run.tokens == (5, 60, 700)


def test_colibri_teacher_forcing_selftest_and_cuda():
    run = colibri.parse(*samples.teacher({2: 77, 9: 5}))
    assert (run.matches, run.mismatches, run.decodes) == ((8, 10), {2: 77, 9: 5}, ())
    run = colibri.parse(samples.selftest("3 4 9"), samples.CUDA_STDERR)
    assert (run.tokens, run.stage.expert_misses) == ((3, 4, 9), 10)
    assert (run.backend, run.resident_tensors, run.resident_bytes) == ("cuda", 30, 500_000_000)


def test_llama_bench():
    run = llamacpp.parse(samples.LLAMA_BENCH)
    assert [stage.tok_s for stage in run.prefills + run.decodes] == [500, 400, 50, 100]
    assert (run.problems, run.backend, run.threads, run.stage.tok_s) == ((), "cpu", 4, 100)


def test_llama_completion():
    run = llamacpp.parse("Paris.", samples.LLAMA_LOG)
    assert [(stage.tokens, stage.tok_s) for stage in run.prefills + run.decodes] == [
        (8, 200),
        (60, 40),
    ]
    assert (run.problems, run.threads, run.load_seconds, run.text) == ((), 4, 0.25, "Paris.")


def test_a_newer_schema_is_a_problem_not_a_guess(ours):
    run = events.parse(ours.replace('"schema":1', '"schema":2'))
    assert "its schema is 2" in run.problems[0]
    assert run.stage is None


def test_output_cut_off_anywhere_is_a_problem(ours):
    for whole in (ours, samples.REPLAY, samples.LLAMA_BENCH, samples.LLAMA_LOG):
        assert not parse_any(whole).problems
        for length in range(len(whole.rstrip())):
            assert parse_any(whole[:length]).problems, whole[:length]


def test_a_whole_run_does_not_hide_that_the_next_is_cut_off(ours):
    assert not events.parse(ours + ours).problems
    assert "cut off" in events.parse(ours + ours.splitlines(keepends=True)[0]).problems[0]


def test_garbled_output_never_raises(ours):
    generator = random.Random(0)
    junk = ["", "\n", "0", "-", "nan", "9" * 400, "1e999", '"', "{", "[]", "null", "\x00", "\ufffd"]
    logs = [ours, samples.REPLAY + samples.PROF, samples.PROMPT, samples.selftest()]
    logs += ["".join(samples.teacher({1: 2})), samples.LLAMA_BENCH, samples.LLAMA_LOG]
    noticed = 0
    for _ in range(3000):
        text = generator.choice(logs)
        for _ in range(generator.randint(1, 4)):
            at = generator.randrange(len(text))
            text = text[:at] + generator.choice(junk) + text[at + generator.randint(0, 9) :]
        run = parse_any(text)
        assert next(describe(run)).startswith("Engine: ")
        assert isinstance(parse_run(text)["parsed"], set)
        noticed += bool(run.problems)
    assert noticed > 1000


def test_a_log_is_read_with_its_twin_whatever_its_bytes(tmp_path):
    stdout, stderr = samples.teacher({4: 8})
    (tmp_path / "run.stdout").write_bytes(b"\xff\xfe" + stdout.encode())
    (tmp_path / "run.stderr").write_text(stderr)
    for name in ("run.stdout", "run.stderr"):
        assert read_log(tmp_path / name).mismatches == {4: 8}


def test_the_task_summarises_a_log(command, ours, tmp_path):
    (log := tmp_path / "run.jsonl").write_text(ours)
    report = json_of(command, "telemetry", str(log))
    assert (report["verdict"], len(report["run"]["tokens"])) == ("parsed", 4)
    shown = command("telemetry", str(log)).out
    assert all(word in shown for word in ("Decode: 3 tokens", "Latency", "hits", "Peak memory"))

    log.write_text(ours[:-40])
    finished = command("telemetry", str(log), "--json")
    assert (finished.code, json.loads(finished.out)["cause"]) == (1, "engine.garbled")
    missing = command("telemetry", "absent.log")
    assert (missing.code, missing.err.splitlines()[-1]) == (1, "fix: correct the path")
