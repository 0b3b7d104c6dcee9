import shlex
from dataclasses import replace

import pytest

import gpuready as api
from gpuready.facts import Facts, Options
from gpuready.project import Project
from gpuready.tasks import collection
from standins.trainers import TrainerProject
from standins.wheels import stack_wheels, torch_wheels

CHECK = ("preflight", "--json", "--device", "cpu", "--quick")


def flags(*overrides):
    return [word for override in overrides for word in ("--set", override)]


def test_values_are_yaml_and_the_last_wins(small_project):
    before = small_project.recipe.read_bytes()
    overrides = [
        "lora.r=4", "lora.r = 8", "training.learning_rate=1e-5", "training.bf16=false",
        "lora.target_modules=[q_proj, v_proj]", "data.eval_path=", "model.eos_token=<|a=b|>",
        "data.sources=[a, b]", "data.sources[1]=c", "data.columns.prompt=question",
    ]  # fmt: skip
    recipe = Project.find(overrides=overrides).recipe
    assert (recipe.lora.r, recipe.lora.target_modules) == (8, ("q_proj", "v_proj"))
    assert (recipe.training.learning_rate, recipe.training.bf16) == (1e-5, False)
    assert (recipe.data.eval_path, recipe.data.sources) == (None, ("a", "c"))
    assert (recipe.model.eos_token, recipe.data.columns) == ("<|a=b|>", {"prompt": "question"})
    assert (recipe.model.max_seq_length, small_project.recipe.read_bytes()) == (128, before)


@pytest.mark.parametrize(
    ("override", "code", "words"),
    [
        ("lora.r=0", "config.bad-value", "at least 1"),
        ("model.max_seq_length=x", "config.bad-value", "whole number"),
        ("lora=8", "config.bad-value", "key: value"),
        ("lora.alhpa=8", "config.unknown-key", "did you mean alpha?"),
        ("lorra.r=8", "config.unknown-key", "did you mean lora?"),
        ("learning_rate=0.1", "config.unknown-key", "training"),
    ],
)
def test_a_finding_points_to_the_flag(gpuready, small_project, override, code, words):
    found = gpuready(*CHECK, "--only", "config.recipe", "--set", override).check(code)
    assert found["where"] == [{"file": f"--set {override.partition('=')[0]}", "line": None}]
    assert words in f"{found['detail']} {found['fix']}"


def test_other_keys_keep_their_places_and_a_bad_line_can_be_overridden(small_project):
    small_project.recipe.write_text("model:\n  base_model: m\n  max_seq_length: !!set x\n")
    loaded = Project.find(overrides=["model.max_seq_length=64", "lora.r=8"]).loaded
    places = (loaded.place(key)[0] for key in ("model.base_model", "lora.r", "lora.alpha"))
    assert loaded.problems == ()
    assert [*map(str, places)] == ["training/config.yaml:2", "--set lora.r", "training/config.yaml"]


@pytest.mark.parametrize(
    "override",
    ["lora.r", "=1", "a..b=1", "0=1", "lora.r=[1", "lora.r=!!python/name:os.system",
     "lora.r=\udcff", "model.base_model.x=1", "data.sources[3]=a", "a." * 5000 + "b=1"],
    ids=lambda text: ascii(text[:20]),
)  # fmt: skip
def test_a_malformed_flag_is_a_usage_error(gpuready, small_project, override):
    result = gpuready(*CHECK, "--set", override)
    assert (result.code, "--set" in result.json["error"]) == (1, True)


def test_it_needs_a_recipe(gpuready):
    assert "none here" in gpuready(*CHECK, "--set", "lora.r=8").json["error"]


def test_printed_commands_carry_it_and_work(gpuready, small_project):
    given = flags("data.sources=[train.jsonl]", "data.dataset_path=new data/train.jsonl")
    given += flags("data.eval_path=")
    prepare = shlex.split(gpuready(*CHECK, "--only", "data.files", *given).json["next"])
    assert gpuready(*prepare[prepare.index("prepare") :]).code == 0
    report = gpuready(*CHECK, "--only", "data.files", *given)
    assert (report.code, shlex.split(report.json["next"])[-6:]) == (0, given)
    assert (small_project.root / "new data/train.jsonl").exists()


@pytest.mark.parametrize("flag", ["set", "trainer", "method"])
def test_a_flag_is_carried_to_exactly_the_tasks_that_take_it(tmp_path, flag):
    project = Project(tmp_path, None, "trl", "dpo", ("lora.r=8",))
    tasks = collection().to_contexts()
    carried = {task.name for task in tasks if f" --{flag} " in project.command(task.name)}
    assert carried == {task.name for task in tasks if flag in task.args} != set()


def test_another_trainers_command_does_not_pretend(gpuready, small_project, environment):
    environment.install(*torch_wheels("2.5.1+cu121"), *stack_wheels())
    config = TrainerProject(small_project, gpuready, environment.python, "axolotl", {})
    result = config.preflight("config", *flags("micro_batch_size=4", "lora.r=8"))
    assert (result.json["plan"]["trainer"], result.json["plan"]["batch_size"]) == ("axolotl", 4)
    assert result.check("config.unknown-key")["where"][0]["file"] == "--set lora.r"
    missing = config.preflight("data.files", "--set", "datasets.0.path=none.jsonl")
    assert missing.check("data.files")["where"][0]["file"] == "--set datasets[0].path"
    facts = Facts(replace(Project.find("run.yaml"), overrides=("lora_r=8",)), Options(device="cpu"))
    start = facts.commands.start(facts.plan)
    assert start.startswith("set lora_r: 8 in run.yaml")
    assert start.endswith("axolotl train run.yaml")


def test_the_function_takes_every_flag_of_the_task(small_project):
    report = api.preflight(
        only="config.recipe",
        for_gpu="RTX 4090",
        trainer="gpuready",
        nproc_per_node=2,
        set={"training.per_device_train_batch_size": 3, "training.learning_rate": 1e-5},
    )
    plan = report.to_json()["plan"]
    assert (report.ready, plan["gpus"], plan["batch_size"]) == (True, 2, 3)
    assert "From --set" in str(report)
    assert not api.preflight(only="config.recipe", set="lora.r=0").ready
    with pytest.raises(TypeError, match="nodes"):
        api.preflight(nodes=2)
    task = next(task for task in collection().to_contexts() if task.name == "preflight")
    keywords = {*api.preflight.__annotations__, *api.api.torchrun.HELP}
    assert task.as_kwargs.keys() - keywords <= {"json", "markdown", "junit", "verbose"}


@pytest.mark.parametrize("text", ["\xa0out", "run:\xa0one", "out\xa0"])
def test_a_value_may_hold_a_no_break_space(small_project, text):
    recipe = Project.find(overrides=[f"training.output_dir={text}"]).require_recipe()
    assert recipe.training.output_dir == text
