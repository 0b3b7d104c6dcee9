"""Checkpoints, caches and tokens that are on disk before a run, and what the run will save."""

import io
import json
import shutil
import zipfile
from types import SimpleNamespace

import pyarrow
import pytest
import tokenizers
import yaml

from gpuready.checks.preflight import gather
from gpuready.checks.verdict import conclude
from gpuready.facts import Facts, Options
from gpuready.project import Project
from standins.project import chat, read_lines, tokenizer_json, write_lines
from standins.trainers import ABSENT

TRAINERS = ("axolotl", "llamafactory", "trl")
NEWEST = {
    "axolotl": {"auto_resume_from_checkpoints": True},
    "llamafactory": {},
    "trl": {"resume_from_checkpoint": True},
}
PLAIN = ("adapter_model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth")
RANKS = ("rng_state_0.pth", "rng_state_1.pth")
FSDP = {"fsdp": "full_shard"}
LAYOUTS = {
    "plain": ({}, PLAIN),
    "shards": ({}, ("model-1.safetensors", "model-2.safetensors", *PLAIN[1:])),
    "deepspeed": ({"deepspeed": {"zero_optimization": {"stage": 2}}}, (
        "global_step/mp_rank_00_model_states.pt", *RANKS, "latest",
        *(f"global_step/bf16_zero_pp_rank_{n}_mp_rank_00_optim_states.pt" for n in (0, 1)),
    )),
    "fsdp": (FSDP, ("pytorch_model_fsdp.bin", "optimizer.bin", "scheduler.pt", *RANKS)),
    "fsdp-sharded": (FSDP, ("scheduler.pt", *RANKS, *(
        f"{folder}/{name}"
        for folder in ("pytorch_model_fsdp_0", "optimizer_0")
        for name in (".metadata", "__0_0.distcp", "__1_0.distcp")
    ))),
}  # fmt: skip
CANNOT_RESUME = {"run.cannot-resume": "fail"}
ZERO3 = {"zero_optimization": {"stage": 3}}
SHARDED = {"state_dict_type": "SHARDED_STATE_DICT"}


def checkpoint(project, step, files=PLAIN, of=20):
    folder, archive = project.root / f"out/checkpoint-{step}", io.BytesIO()
    with zipfile.ZipFile(archive, "w") as opened:
        opened.writestr("data.pkl", "tensors")
    state = {"global_step": step, "max_steps": of, "num_train_epochs": 3}
    contents = {"latest": b"global_step", ".metadata": b"__0_0.distcp __1_0.distcp"}
    weights = (project.root / "model/model.safetensors").read_bytes()
    for path in map(folder.joinpath, files):
        path.parent.mkdir(parents=True, exist_ok=True)
        usual = weights if path.suffix == ".safetensors" else archive.getvalue()
        path.write_bytes(contents.get(path.name, usual))
    if shards := {name: name for name in files if name.startswith("model-")}:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "trainer_state.json").write_text(json.dumps(state))
    return folder


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_torn_checkpoint_is_replaced_by_the_newest_whole_one(config, trainer):
    project = config(trainer, max_steps=20, **NEWEST[trainer])
    checkpoint(project, 3), checkpoint(project, 9)
    (checkpoint(project, 12) / "trainer_state.json").unlink()
    result = project.preflight("run.resume")
    assert result.raised == CANNOT_RESUME
    assert "checkpoint-12/trainer_state.json" in result.check("run.resume")["detail"]
    project.apply(result.check("run.resume")["fix"])
    result = project.preflight("run.resume")
    assert result.raised == {}
    assert result.json["plan"]["resume_from"] == "out/checkpoint-9"
    assert result.json["plan"]["steps_left"] == 11


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_file_that_a_resume_loads_must_be_whole(config, layout):
    settings, files = LAYOUTS[layout]
    project = config("llamafactory", max_steps=20, **settings)
    checkpoint(project, 5, files)
    assert project.preflight("run.resume").raised == {}
    for name in (*files, "trainer_state.json"):
        path = checkpoint(project, 5, files) / name
        path.write_bytes(path.read_bytes()[:-30])
        assert project.preflight("run.resume").raised == CANNOT_RESUME, name
        if not name.startswith("rng"):  # transformers goes on without it
            path.unlink()
            assert project.preflight("run.resume").raised == CANNOT_RESUME, name


@pytest.mark.parametrize(("saved", "run"), [("plain", "deepspeed"), ("fsdp", "plain")])
def test_a_checkpoint_must_suit_the_sharding(config, saved, run):
    project = config("llamafactory", **LAYOUTS[run][0])
    checkpoint(project, 5, LAYOUTS[saved][1])
    assert project.preflight("run.resume").raised == CANNOT_RESUME


def test_a_checkpoint_of_the_model_alone_restarts_the_optimizer(config):
    project = config("llamafactory")
    checkpoint(project, 5, PLAIN[:1])
    assert project.preflight("run.resume").raised == {"run.cannot-resume": "warn"}


@pytest.mark.parametrize("named", ["out/checkpoint-7", True])
def test_a_missing_checkpoint(config, named):
    project = config("trl", resume_from_checkpoint=named)
    assert project.preflight("run.resume").raised == CANNOT_RESUME
    elsewhere = ("run.resume", "--for-gpu", "H100")
    assert project.preflight(*elsewhere).raised == {"run.cannot-resume": "fail"}
    project.set(resume_from_checkpoint="/on/that/machine/checkpoint-7")
    assert project.preflight(*elsewhere).raised == {}


@pytest.mark.parametrize("only", ["run.resume", "data.steps,run.resume"])
def test_a_finished_run_has_no_steps_left(config, only):
    project = config("trl", resume_from_checkpoint=True)
    steps = project.preflight("data.steps").json["plan"]["steps"]
    checkpoint(project, steps, of=steps)
    assert project.preflight(only).raised == CANNOT_RESUME
    project.set(num_train_epochs=4)
    assert project.preflight(only).raised == {}


@pytest.mark.parametrize("trainer", TRAINERS)
def test_starting_again_over_an_unfinished_run(config, trainer):
    project = config(trainer, max_steps=20, overwrite_output_dir=True)
    checkpoint(project, 5)
    result = project.preflight("run.resume")
    assert result.raised == {"run.starts-again": "warn"}
    facts = Facts(Project.find(project.path), Options(python=str(project.python), device="cpu"))
    only = Options(python=str(project.python), device="cpu", only=("run.resume",))
    report = conclude("preflight", facts, gather(Facts(facts.project, only)))
    assert report.next_command.startswith(result.check("run.resume")["fix"])
    project.apply(result.check("run.resume")["fix"])
    assert project.preflight("run.resume").json["plan"]["steps_left"] == 15


def test_a_stage_that_cannot_resume(config):
    project = config("llamafactory", stage="rm", finetuning_type="full", resume_from_checkpoint="x")
    assert project.preflight("run.resume").raised == {"run.cannot-resume": "warn"}
    project.set(stage="ppo", finetuning_type="lora", reward_model="model")
    assert project.preflight("config.options").raised == CANNOT_RESUME


# The name that axolotl 0.19.0 gives the rows of this config.
PREPARED = "27b44b3464a0dbadae876b595aaa5d08"
CACHES = {
    "named": ("axolotl", {"dataset_prepared_path": "ready"}, f"ready/{PREPARED}"),
    "default": ("axolotl", {}, f"last_run_prepared/{PREPARED}"),
    "tokenized": ("llamafactory", {"tokenized_path": "ready"}, "ready/train"),
}


def cached(config, kind):
    trainer, settings, name = CACHES[kind]
    project = config(trainer, **settings)
    tokenizer, folder = tokenizers.Tokenizer.from_str(tokenizer_json()), project.root / name
    texts = (
        "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in row["messages"])
        for row in read_lines(project.root / "train.jsonl")
    )
    table = pyarrow.table({"input_ids": [tokenizer.encode(text).ids for text in texts]})
    folder.mkdir(parents=True)
    with pyarrow.ipc.new_stream(folder / "data-00000-of-00001.arrow", table.schema) as stream:
        stream.write_table(table)
    (folder / "state.json").write_text("{}")
    return project, folder


def reorder_an_answer(rows):
    turn = rows[3]["messages"][-1]
    first, second, third, last = turn["content"].split()
    turn["content"] = f"{first} {third} {second} {last}"


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize(
    "change", [lambda rows: rows.append(chat(999)), list.pop, reorder_an_answer]
)
def test_a_cache_hides_changed_data(config, kind, change):
    project, folder = cached(config, kind)
    rows = read_lines(project.root / "train.jsonl")
    write_lines(project.root / "train.jsonl", rows)  # a newer date is no change
    assert project.preflight("data.cache").check("data.cache")["status"] == "pass"
    change(rows)
    write_lines(project.root / "train.jsonl", rows)
    result = project.preflight("data.cache")
    assert result.raised == {"data.stale-cache": "warn"}
    shutil.rmtree(result.check("data.cache")["fix"].removeprefix("delete ").partition(",")[0])
    assert not folder.exists()
    assert project.preflight("data.cache").raised == {}


def test_a_cache_of_other_settings_is_not_loaded(config):
    project, _ = cached(config, "named")
    write_lines(project.root / "train.jsonl", map(chat, range(50, 60)))
    project.set(sequence_len=120)
    assert project.preflight("data.cache").raised == {}


def test_an_incomplete_cache(config):
    project, folder = cached(config, "named")
    (folder / "state.json").unlink()
    assert project.preflight("data.cache").raised == {"data.stale-cache": "fail"}


@pytest.mark.parametrize(
    ("trainer", "settings", "kept"),
    [
        ("trl", {"max_steps": 1001}, 3),
        ("trl", {"max_steps": 100, "save_steps": 0.25}, 4),
        ("trl", {"save_steps": 1, "save_total_limit": 5}, 5),
        ("trl", {"save_strategy": "no"}, 0),
        ("llamafactory", {"save_strategy": "epoch", "num_train_epochs": 7}, 7),
        ("axolotl", {"num_epochs": 2}, 2),
        ("axolotl", {"num_epochs": 9}, 4),
        ("axolotl", {"saves_per_epoch": 2}, 2),
    ],
)
def test_the_checkpoints_that_are_kept(config, trainer, settings, kept):
    result = config(trainer, **settings).preflight("data.steps,host.disk")
    assert result.check("host.disk")["detail"].startswith(f"{kept} checkpoint")


def test_checkpoints_that_fill_the_disk(config, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    project = config("llamafactory", finetuning_type="full", max_steps=100, save_steps=1)
    result = project.preflight("host.disk")
    assert result.raised == {"host.disk": "fail"}
    project.set(save_only_model=True)
    assert project.preflight("host.disk").raised == {}
    project.set(save_only_model=ABSENT)
    project.apply(result.check("host.disk")["fix"])
    assert project.preflight("host.disk").raised == {}


def test_the_disk_of_another_machine(config):
    project = config("llamafactory", finetuning_type="full", max_steps=100, save_steps=1)
    elsewhere = ("host.disk", "--for-gpu", "H100")
    detail = project.preflight(*elsewhere, device="cuda").check("host.disk")["detail"]
    assert "on that machine the model, 100 checkpoints" in detail
    project.set(max_steps=10**6)
    assert project.preflight(*elsewhere, device="cuda").raised == {"host.disk": "warn"}


def test_an_unknown_number_of_checkpoints_does_not_pass(config):
    assert config("trl").preflight("host.disk").check("host.disk")["status"] == "skip"


@pytest.mark.parametrize(
    ("trainer", "key", "value"),
    [
        ("trl", "push_to_hub", True), ("llamafactory", "push_to_hub", True),
        ("axolotl", "hub_model_id", "me/model"), ("axolotl", "push_dataset_to_hub", "me/rows"),
    ],
)  # fmt: skip
def test_a_push_needs_a_token(config, monkeypatch, tmp_path, trainer, key, value):
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    project = config(trainer, **{key: value})
    assert key in project.preflight("host.token").check("host.no-token")["detail"]
    elsewhere = project.preflight("host.token", "--for-gpu", "H100", device="cuda")
    assert "will need a Hub token" in elsewhere.json["summary"]
    monkeypatch.setenv("HF_TOKEN", "hf_x")
    assert project.preflight("host.token").raised == {}
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "token").write_text("hf_x")
    assert project.preflight("host.token").raised == {}


GATHERED = {"zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}}
FULL = {"finetuning_type": "full"}
WHOLE_AT_END = {"final_state_dict_type": "FULL_STATE_DICT"}
UNSAVED = {"save_strategy": "no"}
WARNS, FAILS, REFUSED = (
    {"run.bad-save": "warn"},
    {"run.bad-save": "fail"},
    {"config.bad-value": "fail"},
)


@pytest.mark.parametrize(
    ("trainer", "settings", "raised"),
    [
        ("llamafactory", FULL | {"deepspeed": ZERO3}, WARNS),
        ("llamafactory", FULL | {"deepspeed": ZERO3, "stage": "rm"}, FAILS),
        ("llamafactory", FULL | {"deepspeed": GATHERED}, {}),
        ("llamafactory", {"deepspeed": ZERO3}, {}),
        ("trl", FSDP | {"fsdp_config": SHARDED}, WARNS),
        ("trl", FSDP | {"fsdp_config": SHARDED} | UNSAVED, FAILS),
        ("trl", FSDP | {"fsdp_config": SHARDED, "save_only_model": True}, REFUSED),
        ("trl", FSDP | {"save_only_model": True, "load_best_model_at_end": True}, REFUSED),
        ("trl", FSDP | {"fsdp_config": {"state_dict_type": "FULL_STATE_DICT"}} | UNSAVED, {}),
        ("axolotl", {"fsdp_config": SHARDED}, {}),
        ("axolotl", {"fsdp_config": SHARDED} | UNSAVED, FAILS),
        ("axolotl", {"fsdp_config": SHARDED, "fsdp_version": 2} | UNSAVED, {}),
        ("axolotl", {"fsdp_config": SHARDED | WHOLE_AT_END} | UNSAVED, {}),
    ],
)  # fmt: skip
def test_what_a_sharded_run_saves(config, trainer, settings, raised):
    assert config(trainer, **settings).preflight("run.save").raised == raised


@pytest.mark.parametrize(
    ("kind", "section", "options"),
    [
        ("DEEPSPEED", "deepspeed_config", {"zero_stage": 3}),
        ("FSDP", "fsdp_config", {"fsdp_version": 2}),
    ],
)
def test_what_an_accelerate_config_saves(config, kind, section, options):
    project = config("trl", use_peft=False, accelerate_config="launch.yaml")
    path = project.root / "launch.yaml"
    path.write_text(yaml.safe_dump({"distributed_type": kind, section: options}))
    result = project.preflight("run.save")
    assert result.raised == WARNS
    edit = result.check("run.save")["fix"].removeprefix("set ").removesuffix(f" in {section}")
    path.write_text(
        yaml.safe_dump({"distributed_type": kind, section: options | yaml.safe_load(edit)})
    )
    assert project.preflight("run.save").raised == {}


@pytest.mark.parametrize(
    ("trainer", "settings", "only"),
    [
        ("trl", {"center_rewards_coefficient": 0.01}, "config.options"),
        ("trl", {"bf16": ABSENT}, "host.device"),
        ("llamafactory", {"bf16": True, "tf32": True}, "host.device"),
        ("llamafactory", {"pure_bf16": True, "use_cpu": True}, "host.device"),
        ("axolotl", {"bf16": True}, "host.device"),
    ],
)
def test_settings_that_stop_the_run_at_once(config, trainer, settings, only):
    project = config(trainer, **settings)
    result = project.preflight(only)
    assert result.raised == REFUSED
    project.apply(result.check(only)["fix"])
    assert project.preflight(only).raised == {}


def test_bf16_works_on_a_cpu_that_is_asked_for(config):
    assert config("trl", bf16=True, use_cpu=True).preflight("host.device").raised == {}
