"""Training in a GPU's precision. gpuready itself gives a CPU only float32."""

import itertools
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from gpuready import workers
from gpuready.facts import Facts, Options
from gpuready.plan.cluster import Cluster
from gpuready.project import Project
from gpuready.trainers.recipe.job import training_job
from gpuready.training.train import train
from gpuready.workflow.start import judged_run

TELLING = {(2, "none", True), (2, "fsdp", True)}
CASES = [
    pytest.param(*case, marks=() if case in TELLING else pytest.mark.slow)
    for case in itertools.product((1, 2), ("none", "fsdp"), (False, True))
]
WARMUP = """
import json, sys
from transformers import modeling_utils
from gpuready.workers.training.trainer import make_arguments, make_trainer
modeling_utils.caching_allocator_warmup = lambda *_: print("reserved")
job = json.load(sys.stdin)
make_trainer(job, make_arguments(job, sys.argv[1], None))
"""


# On a GPU, `get_state_buffer` is where bitsandbytes pages. A CPU gets plain memory from it.
PAGED = """
import bitsandbytes, torch
from gpuready.workers.training.patches import page_again
weight = torch.nn.Parameter(torch.randn(400, 400))
weight.grad = torch.randn(400, 400)
first, resumed = (bitsandbytes.optim.PagedAdamW8bit([weight]) for _ in range(2))
first.step()
resumed.load_state_dict(first.state_dict())
def paged(like, dtype):
    buffer = torch.zeros_like(like, dtype=dtype)
    buffer.is_paged = True
    return buffer
resumed.get_state_buffer = paged
page_again(resumed)
for name in ("state1", "state2"):
    state = resumed.state[weight][name]
    print(state.is_paged, torch.equal(state, first.state[weight][name]))
"""


def test_a_resumed_paged_optimizer_is_paged_again(torch_python):
    command, tooling = [torch_python, "-c", PAGED], Path(workers.__file__).parents[2]
    assert subprocess.check_output(command, cwd=tooling, text=True).split() == ["True"] * 4


def in_bf16(*arguments):
    job = training_job(*arguments)
    job["model"]["precision"] = "bfloat16"
    if quantization := job["model"]["quantization"]:
        quantization["compute_dtype"] = "bfloat16"
    return job


@pytest.fixture
def run(tuning, warm_workers, monkeypatch):
    monkeypatch.setattr("gpuready.training.train.training_job", in_bf16)
    tuning.set(training={"max_steps": 4, "save_steps": 2, "warmup_ratio": 0})

    def run(ranks, resume=False):
        cluster = Cluster(nodes=1, processes=ranks) if ranks > 1 else None
        options = Options(python=str(warm_workers), device="cpu", cluster=cluster)
        facts = Facts(Project.find(tuning.recipe), options)
        summary = train(judged_run(facts), resume=resume).summary
        return summary, (tuning.output / "adapter/adapter_model.safetensors").read_bytes()

    return run


def trains_and_resumes(tuning, run, ranks):
    summary, unbroken = run(ranks)
    assert summary["processes"] == ranks
    assert summary["eval_loss_after"] < 0.98 * summary["eval_loss_before"]
    for later in ("checkpoint-4", "adapter"):
        shutil.rmtree(tuning.output / later)
    assert run(ranks, resume=True)[1] == unbroken


@pytest.mark.parametrize(("ranks", "sharding", "four_bit"), CASES)
def test_it_trains_and_resumes_to_the_same_bits(tuning, run, ranks, sharding, four_bit):
    tuning.set(training={"sharding": sharding}, quantization={"load_in_4bit": four_bit})
    trains_and_resumes(tuning, run, ranks)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"model": {"special_tokens": ["<plan>"]}},
        {"lora": {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}},
        {"lora": {"target_modules": ["all-linear", "embed_tokens"], "dropout": 0}},
    ],
    ids=["new tokens", "whole modules", "embedding"],
)
def test_what_is_trained_beside_the_adapter_does_too(tuning, run, changes):
    tuning.set(**changes)
    trains_and_resumes(tuning, run, ranks=2)


@pytest.mark.parametrize(("sharding", "shown"), [("none", "reserved\n"), ("fsdp", "")])
def test_a_rank_reserves_no_room_for_the_whole_model(tuning, warm_server, sharding, shown):
    tuning.set(training={"sharding": sharding})
    facts = Facts(Project.find(tuning.recipe), Options(device="cpu"))
    job = json.dumps(training_job(facts.trainer, facts.plan))
    assert warm_server.run(WARMUP, tuning.output, stdin=job) == shown
