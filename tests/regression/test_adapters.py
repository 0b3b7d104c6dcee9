"""Other engines, played by scripts that print in their formats."""

import sys

import pytest

from gpuready.base.errors import UserError
from gpuready.regression.session import regress
from telemetry import samples


def stand_in(path, body):
    path.write_text(f"#!{sys.executable}\nimport os, sys\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def judge_colibri(project, tmp_path):
    (tmp_path / "ref_glm.json").write_text("{}")

    def judge(**changes):
        outputs = {
            "REPLAY": (samples.REPLAY, ""),
            "TF": samples.teacher({}),
            "256": (samples.selftest(), ""),
            "2": (samples.selftest(hits=60), ""),
        } | changes
        body = (
            f"outputs = {outputs!r}\n"
            "modes = [name for name in ('REPLAY', 'TF') if name in os.environ]\n"
            "out, err = outputs[[*modes, sys.argv[1]][0]]\n"
            "sys.stdout.write(out); sys.stderr.write(err)"
        )
        program = stand_in(tmp_path / "colibri", body)
        return regress(project, backend="cpu", engine=program, model=str(tmp_path))

    return judge


def test_a_sound_colibri_passes(judge_colibri):
    report = judge_colibri()
    left_out = [finding.id for finding in report.checks if finding.status != "pass"]
    assert left_out == ["engine.sampling", "engine.interface", "engine.baseline"]
    assert report.verdict == "passed"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"REPLAY": (samples.REPLAY[:-30], "")}, "engine.garbled"),
        ({"REPLAY": (samples.REPLAY.replace(" | expert hit 75.0%", ""), "")}, "engine.garbled"),
        ({"REPLAY": (samples.REPLAY.replace("0.050s", "0.090s"), "")}, "engine.bad-profile"),
        (
            {
                "REPLAY": (
                    samples.REPLAY.replace("0.050s", "0.090s").replace("-0.001", "-0.041"),
                    "",
                )
            },
            "engine.bad-profile",
        ),
        (
            {
                "REPLAY": (
                    samples.REPLAY.replace("0.010s", "0.050s").replace("n 0.050", "n 0.010"),
                    "",
                )
            },
            "engine.disk-bound",
        ),
        ({"TF": samples.teacher({1: 5, 2: 5})}, "engine.wrong-logits"),
        ({"TF": (samples.teacher({1: 5, 2: 5})[0], "")}, "engine.wrong-logits"),
        ({"TF": (samples.BANNER, "")}, "engine.wrong-logits"),
        ({"256": (samples.BANNER, "")}, "engine.nondeterministic"),
        ({"2": (samples.selftest("3 9 5", 60), "")}, "engine.cache-changes-output"),
        ({"2": (samples.selftest(), "")}, "engine.cache-ineffective"),
    ],
)
def test_a_faulty_colibri_fails(judge_colibri, changes, cause):
    assert judge_colibri(**changes).cause == cause


def test_llama_bench_is_skipped_for_what_it_gives_no_data_on(project, tmp_path):
    program = stand_in(tmp_path / "llama-bench", f"print({samples.LLAMA_BENCH!r})")
    report = regress(project, backend="cpu", engine=program)
    passed = [finding.id for finding in report.checks if finding.status == "pass"]
    assert passed == ["engine.telemetry", "engine.throughput"]
    assert "llama.cpp writes no logits" in report.checks[1].detail
    assert (report.verdict, report.exit_code) == ("skipped", 0)  # nothing shows that it is right


@pytest.mark.parametrize(("text", "status"), [("'Paris'", "pass"), ("os.getpid()", "fail")])
def test_llama_completion_must_repeat_its_text(project, tmp_path, text, status):
    body = f"print({text}); sys.stderr.write({samples.LLAMA_LOG!r})"
    report = regress(project, backend="cpu", engine="llama.cpp:" + stand_in(tmp_path / "x", body))
    assert (report.checks[2].id, report.checks[2].status) == ("engine.determinism", status)


def test_an_engine_that_fails_is_a_finding_with_its_last_words(project, tmp_path):
    program = stand_in(tmp_path / "llama-bench", "sys.exit('<b>no model</b>')")
    report = regress(project, backend="cpu", engine=program, page=tmp_path / "page.html")
    assert (report.cause, report.exit_code) == ("engine.crashed", 1)
    assert "exited with code 1: <b>no model</b>" in report.checks[0].detail
    assert "&lt;b&gt;no model" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        ("./llama-renamed", "there is no program"),
        (sys.executable, "cannot tell which engine"),
        (f"colibri:{sys.executable}", "its own model folder"),
    ],
)
def test_a_missing_engine_is_an_error_not_a_skip(project, engine, words):
    with pytest.raises(UserError, match=words):
        regress(project, backend="cpu", engine=engine)
