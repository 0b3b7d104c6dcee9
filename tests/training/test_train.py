"""Real QLoRA on the CPU, with a two-layer model."""

import json
import shlex
import shutil
from xml.etree import ElementTree

import pytest

from gpuready.catalog.cards import find_card
from gpuready.facts import Facts, Options
from gpuready.plan.folder import RunFolder
from gpuready.project import Project
from gpuready.trainers.recipe.job import training_job
from gpuready.workers.token_store import TokenReader

STEPS = "40"
TRAINER = """
import json, sys, torch
from gpuready.workers.training.trainer import make_arguments, make_trainer
job = json.load(sys.stdin)
trainer = make_trainer(job, make_arguments(job, sys.argv[1], None))
"""
BATCH = """
batch = trainer.data_collator([trainer.train_dataset[0], trainer.train_dataset[11]])
print(json.dumps({name: tensor.tolist() for name, tensor in batch.items()}))
"""
ATTENTION = """
calls, attend = [], torch.nn.functional.scaled_dot_product_attention
def watched(query, key, *rest, **options):
    calls.append([query.shape[1], key.shape[1], torch.backends.cuda.cudnn_sdp_enabled()])
    return attend(query, key, *rest, **options)
torch.nn.functional.scaled_dot_product_attention = watched
trainer.model(**trainer.data_collator([trainer.train_dataset[0]]))
print(json.dumps(calls))
"""


@pytest.fixture
def with_trainer(tuning, warm_server):
    def run(code):
        facts = Facts(Project.find(tuning.recipe), Options(device="cpu"))
        job = json.dumps(training_job(facts.trainer, facts.plan))
        return json.loads(warm_server.run(TRAINER + code, tuning.output, stdin=job)), facts

    return run


@pytest.fixture(scope="module")
def trained(tmp_path_factory, torch_python, tuning_at):
    """By a worker that starts as a user's does, and not from the warm server."""
    project = tuning_at(tmp_path_factory.mktemp("trained") / "project", torch_python)
    project.summary = project.run("train", "--max-steps", STEPS)
    return project


def test_training_lowers_the_loss_and_leaves_no_pickle(trained):
    summary = trained.summary
    assert (summary["steps"], summary["eval_loss_after"] < 0.9 * summary["eval_loss_before"]) == (
        40,
        True,
    )
    assert json.loads((trained.output / "summary.json").read_text()) == {"version": 1, **summary}
    assert {path.name for path in trained.output.glob("checkpoint-*")} == {
        "checkpoint-36",
        "checkpoint-40",
    }
    assert {path.suffix for path in trained.output.rglob("[!.]*.*")} == {
        ".jinja",
        ".json",
        ".log",
        ".safetensors",
        ".svg",
    }
    curve = ElementTree.parse(trained.output / "loss.svg").find("{*}polyline")
    assert len(curve.get("points").split()) == 40


def flags_of(advice):
    """Less those that `Tuning` gives itself."""
    words = shlex.split(advice.partition(" train ")[2])
    for flag in {"--device", "--python"} & {*words}:
        del words[words.index(flag) : words.index(flag) + 2]
    return words


def test_a_stopped_run_resumes_to_the_same_loss(trained, tuning, gpuready):
    process = tuning.start("train", "--max-steps", STEPS)
    tuning.wait_for_step(process, 6)
    process.terminate()
    stopped = tuning.finish(process, code=143)
    assert (tuning.output / f"checkpoint-{stopped['steps']}").exists()
    assert not (tuning.output / "adapter").exists()
    assert gpuready("diagnose", tuning.output, "--json").json["cause"] == "run.interrupted"

    tuning.set(lora={"r": 8})
    refusal = tuning.run("train", "--resume", code=1)
    assert "lora.r has changed" in refusal["error"]
    resumed = tuning.run("train", *flags_of(refusal["fix"]))
    for key in ("steps", "eval_loss_before", "eval_loss_after", "losses"):
        assert resumed[key] == trained.summary[key]
    assert gpuready("diagnose", tuning.output, "--json").json["verdict"] == "healthy"


def test_a_run_that_was_moved_aside_resumes_by_the_command_that_is_printed(trained, tuning):
    process = tuning.start("train", "--max-steps", STEPS)
    tuning.wait_for_step(process, 6)
    process.terminate()
    step = tuning.finish(process, code=143)["steps"]
    assert RunFolder(tuning.output).unfinished_step() == step
    assert "train --resume" in tuning.run("evaluate", code=1)["fix"]

    tuning.set(lora={"r": 8}, training={"max_steps": 3})
    process = tuning.start("train")
    advice = next(line for line in process.stderr if f"It stopped at step {step}." in line)
    tuning.finish(process)
    assert RunFolder(tuning.output).unfinished_step() is None
    resumed = tuning.run("train", *flags_of(advice))
    assert resumed["adapter"] == str(tuning.output / "previous-1/adapter")
    assert resumed["losses"] == trained.summary["losses"]


def test_a_nan_in_the_base_model_stops_the_run_and_the_earlier_run_is_kept(
    trained, tuning, gpuready
):
    shutil.copytree(trained.output, tuning.output)
    weights = tuning.model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\x00\x00\xc0\x7f")
    ending = tuning.run("train", code=1)
    assert "NaN or infinity, in model.layers.1.post_attention_layernorm.weight" in ending["error"]
    assert ending["fix"] == "download or save the model again"
    assert gpuready("diagnose", tuning.output, "--json").json["cause"] == "model.damaged"
    assert (tuning.output / "previous-1/adapter/adapter_model.safetensors").exists()


def test_a_run_does_not_resume_on_other_weights(trained, tuning):
    shutil.copytree(trained.output, tuning.output, ignore=shutil.ignore_patterns("adapter"))
    weights = tuning.model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-256] + bytes(256))
    assert "the weights of model have changed" in tuning.run("train", "--resume", code=1)["error"]


def test_missing_weights_are_never_made_up(tuning):
    tuning.edit("config.json", mlp_bias=True)
    assert "lack model.layers.0.mlp.down_proj.bias" in tuning.run("train", code=1)["error"]


def test_a_failed_preflight_stops_it(tuning):
    tuning.put(3, "{")
    assert tuning.run("train", code=1)["cause"] == "data.syntax"
    assert not tuning.output.exists()


def test_the_end_token_is_trained_although_it_is_also_the_padding(with_trainer):
    batch, facts = with_trainer(BATCH)
    stored, pad_id = (
        TokenReader(facts.data.scans[0].folder),
        training_job(facts.trainer, facts.plan)["pad_id"],
    )
    for labels, row in zip(batch["labels"], (stored[0], stored[11]), strict=True):
        assert labels == row["labels"] + [-100] * (len(labels) - len(row["labels"]))
        assert labels.count(pad_id) == 1
    assert len(stored[0]["labels"]) != len(stored[11]["labels"])


def test_a_batch_without_padding_stays_on_the_kernels_that_every_gpu_has(tuning, with_trainer):
    tuning.share_key_heads()
    assert with_trainer(ATTENTION)[0] == [[2, 2, False]] * 2


@pytest.mark.parametrize(
    ("settings", "card", "chosen"),
    [({}, "A100", "bfloat16"), ({}, "T4", "float16"), ({"bf16": True}, None, "float32"),
     ({"fp16": True}, "A100", "float16"), ({"bf16": False, "fp16": False}, "A100", "float32")],
)  # fmt: skip
def test_precision(small_project, settings, card, chosen):
    small_project.set(training=settings)
    options = Options(device="cpu", for_gpu=card and find_card(card))
    assert Facts(Project.find(), options).plan.precision.value == chosen
