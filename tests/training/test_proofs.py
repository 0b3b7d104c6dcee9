"""The rehearsal and the memory prediction."""

import json
from dataclasses import replace

import pytest

from gpuready.base.errors import UserError
from gpuready.catalog.cards import find_card
from gpuready.checks import memory, rehearsal
from gpuready.facts import Facts, Options
from gpuready.findings import Finding
from gpuready.observe.sandbox import Sandbox
from gpuready.project import Project
from gpuready.training.adapter import Adapter
from gpuready.training.train import train
from gpuready.workflow.start import judged_run
from standins.project import CHATML, turns, write_lines

SMALL_COPY = """
import json, sys
from gpuready.workers.training import small_model
small_model.make_small_model(json.loads(sys.argv[1])).save_pretrained(sys.argv[2])
"""
CROP = """
import os, sys, torch
os.environ["GPUREADY_OBSERVER"] = sys.argv[1]
from gpuready.workers.observer.steps import cropped
ids = torch.arange(5000)[None]
labels = ids.where((4000 <= ids) & (ids < 4010), -100)
print(cropped({"input_ids": ids, "labels": labels}, 2048)["input_ids"][0].tolist())
"""

pytestmark = pytest.mark.usefixtures("warm_workers")


def judge(check, project, **options):
    facts = Facts(
        Project.find(project.recipe), Options(python=str(project.python), device="cpu", **options)
    )
    outcome = check.run(facts)
    [finding] = [outcome] if isinstance(outcome, Finding) else outcome
    return finding, facts


def test_a_pass_is_remembered_until_the_recipe_or_data_change(tuning, monkeypatch):
    assert judge(rehearsal.runs, tuning)[0].status == "pass"
    monkeypatch.setattr(Sandbox, "run", lambda *_, **__: 1 / 0)
    assert judge(rehearsal.runs, tuning)[0].status == "pass"
    for change in (
        lambda: monkeypatch.setenv("CUDA_HOME", "x"),
        lambda: tuning.put(1, turns("a", "b")),
    ):
        change()
        with pytest.raises(ZeroDivisionError):
            judge(rehearsal.runs, tuning)
        monkeypatch.delenv("CUDA_HOME", raising=False)


@pytest.mark.parametrize(
    ("own", "ending"), [({}, "site$"), ({"PYTHONPATH": "target"}, "site:target$")]
)
def test_the_rehearsal_has_the_pythonpath_that_training_has(tuning, monkeypatch, own, ending):
    """Training keeps only the one that gpuready itself came by."""

    def run(*_, env, **__):
        raise InterruptedError(env["PYTHONPATH"])

    monkeypatch.setenv("PYTHONPATH", "their-modules")
    monkeypatch.setattr(Sandbox, "run", run)
    monkeypatch.setattr("gpuready.base.process.own_path", lambda _: own)
    with pytest.raises(InterruptedError, match=ending):
        judge(rehearsal.runs, tuning)


def test_the_rehearsal_catches_what_no_file_shows(tuning):
    tuning.edit("config.json", hidden_act="no-such-activation")
    finding, _ = judge(rehearsal.runs, tuning)
    assert (finding.code, "no-such-activation" in finding.detail) == ("run.rehearsal-failed", True)


@pytest.mark.parametrize(
    ("change", "named"), [({"intermediate_size": 96}, "down_proj"), ({"mlp_bias": True}, "bias")]
)
def test_weights_that_do_not_fill_the_model_are_found_before_the_run(tuning, change, named):
    tuning.edit("config.json", **change)
    finding, _ = judge(rehearsal.runs, tuning)
    assert (finding.code, named in finding.detail) == ("model.damaged", True)


def rename_weights(project, rename):
    path = project.model / "model.safetensors"
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps({rename(k): v for k, v in json.loads(content[8:start]).items()}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + content[start:])


def test_weights_saved_from_a_wrapper_name_its_prefix(tuning):
    rename_weights(tuning, lambda name: f"_orig_mod.{name}")
    finding, _ = judge(rehearsal.runs, tuning)
    assert (finding.code, "`_orig_mod.`" in finding.fix) == ("model.damaged", True)


@pytest.mark.parametrize(
    ("targets", "code"),
    [(r"layers\.\d+\.self_attn\.q_proj", "model.unknown-target"), (r".*\.1\.mlp\.up_proj", None)],
)
def test_the_real_pattern_meets_the_real_layers(tuning, targets, code):
    tuning.set(lora={"target_modules": targets})
    assert judge(rehearsal.runs, tuning)[0].code == code


def test_a_layer_named_beside_all_linear_is_trained(tuning):
    tuning.set(lora={"target_modules": ["all-linear", "embed_tokens"]})
    _, facts = judge(rehearsal.runs, tuning, max_steps=3)
    train(judged_run(facts))
    saved = (tuning.output / "adapter/adapter_model.safetensors").read_bytes()
    assert (b"embed_tokens.lora_embedding_A" in saved, b"up_proj.lora_A" in saved) == (True, True)


def test_a_run_that_changes_no_weight_is_no_success(tuning):
    options = Options(python=str(tuning.python), device="cpu", max_steps=1)
    with pytest.raises(UserError, match="unchanged") as raised:
        train(judged_run(Facts(Project.find(tuning.recipe), options)))
    assert (raised.value.code, (tuning.output / "adapter").exists()) == ("run.too-few-steps", False)


def test_checkpointing_is_off_only_with_room_to_spare_and_no_word_in_the_recipe(tuning):
    def checkpoints(gib):
        card = replace(find_card("RTX 4090"), total=int(gib * 2**30))
        finding, facts = judge(memory.fits, tuning, for_gpu=card)
        return judged_run(facts, [finding]).plan.gradient_checkpointing.value

    assert (checkpoints(24), checkpoints(0.8)) == (False, True)
    tuning.set(training={"gradient_checkpointing": True})
    assert checkpoints(24)


def test_the_best_adapter_is_kept(tuning):
    """Each step lowers the head's logits for every token that the training answers lack."""
    write_lines(tuning.train, [{"messages": turns("Say it.", "oak " * 20)}] * 8)
    write_lines(tuning.eval, [{"messages": turns("Say it.", "zz qq xx " * 5)}])
    tuning.set(
        lora={"dropout": 0, "modules_to_save": ["lm_head"]},
        training={
            "max_steps": 12, "eval_steps": 2, "learning_rate": 0.01, "warmup_ratio": 0,
            "lr_scheduler_type": "constant",
        },
    )  # fmt: skip
    options = Options(python=str(tuning.python), device="cpu")
    summary = train(judged_run(Facts(Project.find(tuning.recipe), options))).summary
    during = [(loss, step) for step, loss in summary["eval_losses"] if step]
    print(during)
    assert during[-1][0] > min(during)[0] + 0.5  # the premise, by far more than any rounding
    assert (summary["eval_loss_after"], summary["best_step"]) == min(during)
    kept, best, last = (
        (tuning.output / folder / "adapter_model.safetensors").read_bytes()
        for folder in ("adapter", ".best-adapter", "checkpoint-12")
    )
    assert kept == best
    assert kept != last
    for folder in ("adapter", ".best-adapter", "checkpoint-12"):
        assert Adapter(tuning.output / folder).recorded_format.template == CHATML


def test_a_patch_whose_target_has_gone_fails_loudly(warm_server):
    script = (
        "import importlib, transformers; from gpuready.workers.training import trainer;"
        "del transformers.Trainer._load_rng_state; importlib.reload(trainer)"
    )
    with pytest.raises(AssertionError, match="has no _load_rng_state, which gpuready must replace"):
        warm_server.run(script)


def test_a_wide_model_is_rehearsed_narrow_with_its_own_heads(tuning, tmp_path, warm_server):
    wide = {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}
    tuning.edit("config.json", num_hidden_layers=28, **wide)
    job = {"folder": str(tuning.model), "trust_remote_code": False, "attention": None}
    warm_server.run(SMALL_COPY, json.dumps(job), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert [config[key] for key in ("num_hidden_layers", "head_dim", *wide)] == [2, 128, 256, 2, 1]


def test_rows_too_long_for_a_cpu_are_cut_around_their_answer(warm_server, tmp_path):
    (settings := tmp_path / "settings.json").write_text(json.dumps({"scratch": str(tmp_path)}))
    ids = json.loads(warm_server.run(CROP, settings))
    assert ids == list(range(4010 - 2048, 4010))


def test_the_change_that_is_advised_makes_it_fit(tuning):
    tuning.edit("config.json", intermediate_size=60_000)
    tuning.put(1, turns("a", "red " * 200))
    tuning.set(training={"per_device_train_batch_size": 64, "gradient_checkpointing": False})
    card = replace(find_card("RTX 4090"), total=6 << 30)
    finding, facts = judge(memory.fits, tuning, for_gpu=card)
    assert (finding.code, finding.status, "RTX 4090" in finding.detail) == (
        "run.out-of-memory",
        "fail",
        True,
    )
    # Two layers' gate and up projections in bf16, at the least.
    assert finding.figures["memory"]["activations"] >= 64 * 127 * 60_000 * 8
    lines = finding.fix.removeprefix("set ").partition(", which")[0].split(" and ")
    tuning.set(training=dict(line.removeprefix("training.").split(": ") for line in lines))
    finding, facts = judge(memory.fits, tuning, for_gpu=card)
    training = facts.recipe.training
    assert (
        finding.status,
        training.per_device_train_batch_size * training.gradient_accumulation_steps,
    ) == ("pass", 128)


@pytest.mark.parametrize("absent", ["train.jsonl", "model/model.safetensors"])
def test_memory_is_predicted_before_there_is_data_or_weights(gpuready, tuning, absent):
    (tuning.root / absent).unlink()
    flags = ("--config", tuning.recipe, "--python", tuning.python, "--for-gpu", "T4")
    result = gpuready("preflight", "--json", *flags)
    assert list(result.raised.values()) == ["fail" if absent == "train.jsonl" else "warn"]
    assert result.check("run.memory")["status"] == "pass"
    assert (result.json["estimate"] is None) == (absent == "train.jsonl")
    assert result.json["memory"]["weights"] > 0
