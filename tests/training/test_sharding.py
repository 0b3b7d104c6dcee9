"""FSDP on two CPU processes, against the same run without it."""

import pytest

from gpuready.checks import rehearsal
from gpuready.facts import Facts, Options
from gpuready.project import Project

TWO = ("--nproc-per-node", "2", "--max-steps", "12")


@pytest.mark.parametrize("four_bit", [False, True])
def test_the_rehearsal_goes_through_fsdp(tuning, warm_workers, four_bit):
    tuning.set(training={"sharding": "fsdp"}, quantization={"load_in_4bit": four_bit})
    options = Options(python=str(warm_workers), device="cpu")
    [finding] = rehearsal.runs.run(Facts(Project.find(tuning.recipe), options))
    assert (finding.status, finding.code) == ("pass", None), finding.detail


@pytest.mark.slow
@pytest.mark.parametrize("four_bit", [False, True])
def test_it_trains_as_two_whole_models_do_and_resumes(tuning, four_bit):
    tuning.set(quantization={"load_in_4bit": four_bit})
    whole = tuning.run("train", *TWO)
    tuning.set(training={"sharding": "fsdp"})
    sharded = tuning.run("train", *TWO)
    print(whole["eval_loss_before"], whole["eval_loss_after"], sharded["eval_loss_after"])
    assert sharded["eval_loss_after"] == pytest.approx(whole["eval_loss_after"], rel=1e-3)
    assert sharded["eval_loss_after"] < 0.98 * sharded["eval_loss_before"]

    process = tuning.start("train", *TWO)
    tuning.wait_for_step(process, 2)
    process.terminate()
    assert tuning.finish(process, code=143)["steps"] < 12
    resumed = tuning.run("train", "--resume", *TWO[:2])
    assert resumed["eval_loss_after"] == sharded["eval_loss_after"]
    assert tuning.run("export", "--adapter", resumed["adapter"])["folder"]


def test_an_optimizer_that_cannot_be_sharded(gpuready, small_project):
    small_project.set(training={"sharding": "fsdp", "optim": "adamw_8bit"})
    result = gpuready("preflight", "--quick", "--json", "--device", "cpu", "--only", "config")
    assert "adamw_torch" in result.check("config.bad-value")["fix"]
