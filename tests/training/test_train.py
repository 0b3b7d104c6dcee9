"""Real QLoRA on the CPU, with a two-layer model."""

import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from gpuready.catalog.cards import find_card
from gpuready.facts import Facts, Options
from gpuready.project import Project
from gpuready.trainers.recipe.job import training_job
from gpuready.workers.token_store import TokenReader

STEPS = "40"
TRAINER = """
import json, sys, torch
sys.path.append(sys.argv[1])
from gpuready.workers.training.trainer import make_arguments, make_trainer
job = json.load(sys.stdin)
trainer = make_trainer(job, make_arguments(job, sys.argv[2], None))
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


def with_trainer(tuning, code):
    facts = Facts(Project.find(tuning.recipe), Options(device="cpu"))
    done = subprocess.run(
        [
            tuning.python,
            "-c",
            TRAINER + code,
            Project.find(__file__).root / "tooling",
            tuning.output,
        ],
        input=json.dumps(training_job(facts.trainer, facts.plan)),
        capture_output=True,
        text=True,
        check=True,
    )
    return json.loads(done.stdout), facts


@pytest.fixture(scope="module")
def trained(tmp_path_factory, torch_python, tuning_at):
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
        ".json",
        ".log",
        ".safetensors",
        ".svg",
    }
    curve = ElementTree.parse(trained.output / "loss.svg").find("{*}polyline")
    assert len(curve.get("points").split()) == 40


def test_a_stopped_run_resumes_to_the_same_loss(trained, tuning, gpuready):
    process = tuning.start("train", "--max-steps", STEPS)
    tuning.wait_for_step(process, 6)
    process.terminate()
    stopped = tuning.finish(process, code=143)
    assert (tuning.output / f"checkpoint-{stopped['steps']}").exists()
    assert not (tuning.output / "adapter").exists()
    assert gpuready("diagnose", tuning.output, "--json").json["cause"] == "run.interrupted"

    tuning.set(lora={"r": 8})
    assert "lora.r has changed" in tuning.run("train", "--resume", code=1)["error"]
    tuning.set(lora={"r": 4})
    resumed = tuning.run("train", "--resume")
    for key in ("steps", "eval_loss_before", "eval_loss_after", "losses"):
        assert resumed[key] == trained.summary[key]
    assert gpuready("diagnose", tuning.output, "--json").json["verdict"] == "healthy"


def test_the_trainer_saves_and_stops_when_gpuready_is_killed(tuning):
    tuning.set(training={"save_steps": 5000})
    process = tuning.start("train", "--max-steps", "2000")
    tuning.wait_for_step(process, 2)
    process.kill()
    process.communicate()  # the trainer holds the pipes until it ends
    assert len(list(tuning.output.glob("checkpoint-*"))) == 1
    assert not (tuning.output / "adapter").exists()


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


def test_missing_weights_are_never_made_up(tuning):
    tuning.edit("config.json", mlp_bias=True)
    assert "lack model.layers.0.mlp.down_proj.bias" in tuning.run("train", code=1)["error"]


def test_a_failed_preflight_stops_it(tuning):
    tuning.put(3, "{")
    assert tuning.run("train", code=1)["cause"] == "data.syntax"
    assert not tuning.output.exists()


def test_the_end_token_is_trained_although_it_is_also_the_padding(tuning):
    batch, facts = with_trainer(tuning, BATCH)
    stored, pad_id = (
        TokenReader(facts.data.scans[0].folder),
        training_job(facts.trainer, facts.plan)["pad_id"],
    )
    for labels, row in zip(batch["labels"], (stored[0], stored[11]), strict=True):
        assert labels == row["labels"] + [-100] * (len(labels) - len(row["labels"]))
        assert labels.count(pad_id) == 1
    assert len(stored[0]["labels"]) != len(stored[11]["labels"])


def test_a_batch_without_padding_stays_on_the_kernels_that_every_gpu_has(tuning):
    tuning.share_key_heads()
    assert with_trainer(tuning, ATTENTION)[0] == [[2, 2, False]] * 2


@pytest.mark.parametrize(
    ("settings", "card", "chosen"),
    [({}, "A100", "bfloat16"), ({}, "T4", "float16"), ({"bf16": True}, None, "float32"),
     ({"fp16": True}, "A100", "float16"), ({"bf16": False, "fp16": False}, "A100", "float32")],
)  # fmt: skip
def test_precision(small_project, settings, card, chosen):
    small_project.set(training=settings)
    options = Options(device="cpu", for_gpu=card and find_card(card))
    assert Facts(Project.find(), options).plan.precision.value == chosen
