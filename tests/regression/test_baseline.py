import itertools
import math
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from gpuready.base import process
from gpuready.base.errors import UserError
from gpuready.project import Project
from gpuready.regression import baseline
from gpuready.regression.fixtures import open_fixture
from gpuready.regression.speed import Change, estimate, race


def answers(true_ratio, noise, stalls=0.0, drift=0.0, trials=100):
    """Races between two imagined programs, on a machine that is noisy, stalls and slows down."""
    generator, found = random.Random(0), Counter()
    for _ in range(trials):
        machine = [1.0]

        def program(cost, machine=machine):
            machine[0] *= 1 + drift
            stall = generator.uniform(2, 20) if generator.random() < stalls else 1
            return {"decode": cost * machine[0] * stall * generator.lognormvariate(0, noise)}

        found[race(lambda: program(1), lambda: program(true_ratio), math.inf)["decode"].answer] += 1
    return found


def test_a_quiet_machine_gives_clear_answers():
    assert answers(1.15, 0.03) == {"slower": 100}
    assert answers(1, 0.03) == {"same": 100}
    assert answers(0.87, 0.03) == {"faster": 100}


def test_noise_stalls_and_drift_never_cry_wolf():
    for found in (answers(1, 0.5), answers(1, 0.05, stalls=0.4), answers(1, 0.02, drift=0.1)):
        assert set(found) <= {"same", "inconclusive"}


def test_a_slowdown_lost_in_noise_is_never_called_the_same():
    assert set(answers(1.15, 0.5)) == {"slower", "inconclusive"}


def test_too_few_pairs_settle_nothing():
    assert (estimate([2.0] * 9).answer, estimate([2.0] * 10).answer) == ("inconclusive", "slower")


def test_the_interval_is_the_sign_tests():
    change = estimate(range(1, 21))  # P(2 or fewer heads in 20) is 0.0002, and 3 or fewer 0.0013
    assert (change.low, change.ratio, change.high) == (3, 10.5, 18)


@pytest.mark.parametrize(
    ("low", "high", "outcome"),
    [(0.98, 1.02, "pass"), (0.9, 1.02, "pass"), (0.98, 1.1, "skip"), (1.06, 1.1, "engine.slower")],
)
def test_only_a_slowdown_that_is_ruled_out_passes(project, cpu, monkeypatch, low, high, outcome):
    changes = {"decode": Change(1, 1, 1), "prefill": Change(low, low, high)}
    monkeypatch.setattr(baseline, "race", lambda *_: changes)
    kept = baseline.Baseline(cpu.path, "itself")
    finding = baseline.judge(cpu, kept, open_fixture(project, "tiny"))
    assert (finding.code or finding.status) == outcome


def test_less_work_than_the_baseline_warns(project, cpu, monkeypatch):
    counts = iter([{"launches": 9}, {"launches": 7}])
    monkeypatch.setattr(baseline, "_counters", lambda *_: next(counts))
    monkeypatch.setattr(baseline, "race", lambda *_: {"decode": Change(1, 1, 1)})
    finding = baseline.judge(cpu, baseline.Baseline(cpu.path, "it"), open_fixture(project, "tiny"))
    assert (finding.status, finding.code) == ("warn", "engine.less-work")
    assert "launches went from 9 to 7" in finding.detail


def test_launches_that_depend_on_the_disks_timing_are_not_counted(project, emulated, monkeypatch):
    replay, extra = baseline._replay, itertools.count()

    def with_ever_smaller_groups(engine, fixture, **options):
        run = replay(engine, fixture, **options)
        (stage,) = run.prefills
        launches = stage.launches + (next(extra) if stage.expert_misses else 0)
        return replace(run, prefills=(replace(stage, launches=launches),))

    monkeypatch.setattr(baseline, "_replay", with_ever_smaller_groups)
    first, second = (baseline._counters(emulated, open_fixture(project, "tiny")) for _ in "12")
    assert first == second
    assert min(first["launches"], first["expert_misses"]) > 0


def test_against_builds_the_committed_sources_not_the_working_tree(tmp_path, monkeypatch):
    (sources := tmp_path / "engine").mkdir()
    recipe = "all:\n\tmkdir -p ../out/cpu\n\ttouch ../out/cpu/check-kernels\n"
    (sources / "Makefile").write_text(recipe + "\tcp main.c ../out/cpu/gpuready-engine\n")
    (sources / "main.c").write_text("committed")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "engine"], [*identity, "commit", "-m", "Add the engine"]):
        assert process.run(["git", *command], cwd=tmp_path).ok
    (sources / "main.c").write_text("edited")
    monkeypatch.setattr(baseline, "source_folder", lambda: sources)
    assert baseline.find(Project(tmp_path), "cpu", "HEAD").path.read_text() == "committed"
    assert (sources / "main.c").read_text() == "edited"
    with pytest.raises(UserError, match="HEAD~5 is not a git revision"):
        baseline.find(Project(tmp_path), "cpu", "HEAD~5")
