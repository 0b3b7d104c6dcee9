"""The run plan: which GPUs a run uses, its precision and its steps."""

import pytest

from standins.project import chat, write_lines

A100, DISPLAY_CARD = {"sm": 80}, {"sm": 61, "mib": 2048}


@pytest.fixture
def preflight(gpuready, small_project, machine):
    return lambda only, *flags: gpuready("preflight", "--quick", "--json", "--only", only, *flags)


def test_the_report_has_the_plan(preflight, small_project):
    small_project.set(
        quantization={"load_in_4bit": True},
        training={"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3},
    )
    assert preflight("data.steps").json["plan"] == {
        "trainer": "gpuready", "base_model": "model", "method": "sft", "adapter": "qlora",
        "precision": "bfloat16", "max_seq_length": 128, "batch_size": 4,
        "gradient_checkpointing": True,
        "gradient_accumulation_steps": 3, "gpus": 1, "steps": 12, "steps_left": 12,
        "resume_from": None, "unchecked_keys": [],
        "reads": ["eval.jsonl", "model", "train.jsonl", "training/config.yaml"],
        "writes": ["outputs/run"],
    }  # fmt: skip


class TestMixedGpus:
    @pytest.mark.parametrize(("used", "precision"), [(1, "bfloat16"), (2, "float16")])
    def test_only_the_runs_gpus_choose_its_precision(self, preflight, machine, used, precision):
        machine.gpus(A100, DISPLAY_CARD)
        plan = preflight("config", "--nproc-per-node", used).json["plan"]
        assert (plan["gpus"], plan["precision"]) == (used, precision)

    def test_a_busy_gpu_blocks_only_a_run_that_uses_it(self, preflight, machine):
        machine.gpus(A100, A100 | {"used": 40000})
        assert preflight("gpu.free").raised == {}
        assert preflight("gpu.free", "--nproc-per-node", 2).raised == {"gpu.busy": "fail"}

    def test_ram_is_counted_for_the_runs_processes(self, preflight, machine):
        machine.gpus(*[A100] * 4)
        machine.host(memory=3 << 30)
        assert preflight("host.ram").raised == {}
        assert preflight("host.ram", "--nproc-per-node", 4).raised == {"host.ram": "fail"}


@pytest.mark.parametrize(
    ("rows", "training", "raised"),
    [
        (4, {"warmup_steps": 1}, "fail"),
        (4, {"warmup_ratio": 0.03}, "fail"),
        (4, {"warmup_steps": 5, "lr_scheduler_type": "constant"}, None),
        (40, {"warmup_steps": 100}, "warn"),
        (40, {"warmup_steps": 10, "lr_scheduler_type": "polynomial"}, "fail"),
        (40, {"warmup_steps": 2}, None),
    ],
)
def test_steps_are_counted_against_the_warm_up(preflight, small_project, rows, training, raised):
    write_lines(small_project.train, map(chat, range(rows)))
    batch = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    small_project.set(training=training | batch | {"num_train_epochs": 1})
    assert preflight("data.steps").raised.get("run.too-few-steps") == raised


class TestGemma3:
    @pytest.fixture(autouse=True)
    def gemma(self, small_project):
        small_project.edit("config.json", model_type="gemma3_text")

    def test_fp16_is_never_chosen(self, preflight):
        result = preflight("model.precision", "--for-gpu", "T4")
        assert (result.code, result.json["plan"]["precision"]) == (0, "float32")

    @pytest.mark.parametrize(("card", "fix"), [("T4", "float32"), ("A100", "training.bf16: true")])
    def test_fp16_is_refused_with_what_the_card_has(self, preflight, small_project, card, fix):
        small_project.set(training={"fp16": True})
        finding = preflight("model.precision", "--for-gpu", card).check("model.precision")
        assert (finding["code"], fix in finding["fix"]) == ("config.unsupported-on-gpu", True)


class TestQuick:
    @pytest.mark.parametrize(("parameters", "offered"), [(8e9, True), (70e9, False)])
    def test_weights_that_alone_exceed_the_card(
        self, preflight, small_project, parameters, offered
    ):
        small_project.add_sparse_weight("model.layers.0.mlp.big_proj.weight", parameters)
        result = preflight("run.memory", "--for-gpu", "RTX 3070")
        fix = result.check("run.out-of-memory")["fix"]
        assert ("load_in_4bit" in fix, "max_seq_length" in fix) == (offered, False)
        assert "--for-gpu" in result.json["next"]

    def test_it_names_what_it_left_unchecked(self, preflight):
        assert "Not checked: run.memory" in preflight("run.memory").json["summary"]
