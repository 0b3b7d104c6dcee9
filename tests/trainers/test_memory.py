"""Other trainers' memory, for a model of 1.1 billion parameters that has only a config."""

import pytest

PARAMETERS = 1.1e9
FULL = {"use_peft": False, "dtype": "bfloat16", "bf16": True}


@pytest.fixture
def memory(config, small_project, warm_workers):
    (small_project.model / "model.safetensors").unlink()
    small_project.edit(
        "config.json", hidden_size=2048, intermediate_size=5632, num_hidden_layers=22,
        num_attention_heads=32, num_key_value_heads=4, vocab_size=32000, tie_word_embeddings=False,
        dtype="bfloat16",
    )  # fmt: skip

    def judge(project, cards="H100"):
        project.python = warm_workers
        flags = ("--for-gpu", cards, "--ignore", "model.damaged")
        result = project.preflight("run.memory", *flags, quick=False)
        return result.json.get("memory"), result.check("run.memory")

    return judge


def each_parameter(figures, *parts):
    return [round(figures[part] / PARAMETERS, 1) for part in parts]


def test_each_trainer_loads_its_own_dtype(config, memory):
    trl, _ = memory(config("trl", bf16=True, max_length=512))
    factory, _ = memory(config("llamafactory", bf16=True, cutoff_len=512))
    assert each_parameter(trl, "weights") + each_parameter(factory, "weights") == [4, 2]
    assert trl["logits"] < factory["logits"]


def test_full_tuning_and_its_shards(config, memory):
    parts = ("weights", "gradients", "optimizer")
    whole = config("llamafactory", finetuning_type="full", bf16=True, gradient_accumulation_steps=2)
    assert each_parameter(memory(whole)[0], *parts) == [4, 4, 8]
    for stage, expected in ((1, [2, 2, 3]), (2, [2, 0.5, 3]), (3, [0.5, 0.5, 3])):
        whole.set(deepspeed={"zero_optimization": {"stage": stage}})
        assert each_parameter(memory(whole, "4x H100")[0], *parts) == expected
    fsdp = config("trl", fsdp="full_shard", **FULL)
    assert each_parameter(memory(fsdp, "4x H100")[0], *parts) == [1, 1, 2]


def test_the_head_and_embedding_are_gathered_with_a_buffer_each(config, memory):
    figures, _ = memory(config("trl", fsdp="full_shard", max_length=16), "4x H100")
    embedding = 32000 * 2048 * 4
    assert figures["gathered"] + figures["activations"] + figures["logits"] >= 4 * embedding


def test_dpo_has_pairs_and_without_an_adapter_a_second_model(config, memory):
    sft, _ = memory(config("trl", gradient_accumulation_steps=2, **FULL))
    dpo, _ = memory(config("trl", gradient_accumulation_steps=2, beta=0.1, **FULL))
    assert (each_parameter(dpo, "reference"), "reference" in sft) == ([2], False)
    assert "reference" not in memory(config("trl", beta=0.1))[0]


@pytest.mark.parametrize(
    ("trainer", "changes", "named"),
    [
        ("trl", {"num_generations": 2}, "GRPO"),
        ("llamafactory", {"use_unsloth": True}, "use_unsloth"),
        ("axolotl", {"tensor_parallel_size": 2}, "tensor_parallel_size"),
        ("axolotl", {"a_newer_offloading": True}, "a_newer_offloading"),
    ],
)
def test_what_is_not_modelled_never_passes(config, memory, trainer, changes, named):
    figures, finding = memory(config(trainer, **changes))
    assert (figures, finding["status"], named in finding["detail"]) == (None, "skip", True)


def test_the_remedy_is_in_the_trainers_keys_and_fits(config, memory):
    project = config("axolotl", adapter=None, lora_target_modules=None, micro_batch_size=1)
    _, finding = memory(project, "RTX 3070")
    assert (finding["code"], "adapter: lora" in finding["fix"]) == ("run.out-of-memory", True)
    project.apply(finding["fix"])
    assert memory(project, "RTX 3070")[1]["status"] == "pass"
