"""The rehearsal and the memory prediction."""

from dataclasses import replace

import pytest

from gpuready.catalog.cards import find_card
from gpuready.checks import memory, rehearsal
from gpuready.checks.facts import Facts, Options
from gpuready.project import Project
from standins.project import turns


def judge(check, project, **options):
    facts = Facts(
        Project.find(project.recipe), Options(python=str(project.python), device="cpu", **options)
    )
    return check.judge(facts), facts


def test_a_pass_is_remembered_until_the_recipe_or_data_change(tuning, monkeypatch):
    assert judge(rehearsal.runs, tuning)[0].status == "pass"
    monkeypatch.setattr(rehearsal.client, "call", lambda *_, **__: 1 / 0)
    assert judge(rehearsal.runs, tuning)[0].status == "pass"
    for change in (
        lambda: monkeypatch.setenv("CUDA_HOME", "x"),
        lambda: tuning.put(1, turns("a", "b")),
    ):
        change()
        with pytest.raises(ZeroDivisionError):
            judge(rehearsal.runs, tuning)
        monkeypatch.delenv("CUDA_HOME", raising=False)


def test_the_rehearsal_catches_what_no_file_shows(tuning):
    tuning.edit("config.json", hidden_act="no-such-activation")
    finding, _ = judge(rehearsal.runs, tuning)
    assert (finding.code, "no-such-activation" in finding.detail) == ("run.rehearsal-failed", True)


def test_the_change_that_is_advised_makes_it_fit(tuning):
    tuning.edit("config.json", vocab_size=150_000)
    tuning.put(1, turns("a", "red " * 200))
    tuning.set(training={"per_device_train_batch_size": 64, "gradient_checkpointing": False})
    card = replace(find_card("RTX 4090"), total=6 << 30)
    finding, facts = judge(memory.fits, tuning, for_gpu=card)
    assert (finding.code, finding.status, "RTX 4090" in finding.detail) == (
        "run.out-of-memory",
        "fail",
        True,
    )
    # The logits in bf16 and float32, at the least.
    assert facts.extra["memory"]["logits"] >= 64 * 128 * 150_000 * 6
    lines = finding.fix.removeprefix("set ").partition(", which")[0].split(" and ")
    tuning.set(training=dict(line.removeprefix("training.").split(": ") for line in lines))
    finding, facts = judge(memory.fits, tuning, for_gpu=card)
    training = facts.recipe.training
    assert (
        finding.status,
        training.per_device_train_batch_size * training.gradient_accumulation_steps,
    ) == ("pass", 128)
