"""Other trainers' memory, for a model of 1.1 billion parameters that has only a config."""

import pytest

from standins.project import turns, write_lines

PARAMETERS = 1.1e9
FULL = {"use_peft": False, "dtype": "bfloat16", "bf16": True}


@pytest.fixture
def memory(config, small_project, warm_workers):
    (small_project.model / "model.safetensors").unlink()
    write_lines(
        small_project.train, ({"messages": turns(f"{n}?", "oak " * 2100)} for n in range(16))
    )
    small_project.edit(
        "config.json", hidden_size=2048, intermediate_size=5632, num_hidden_layers=22,
        num_attention_heads=32, num_key_value_heads=4, vocab_size=32000, head_dim=64,
        tie_word_embeddings=False, dtype="bfloat16",
    )  # fmt: skip

    def judge(project, cards="H100"):
        project.python = warm_workers
        result = project.preflight("run.memory", "--for-gpu", cards, quick=False)
        judge.report = result.json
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
    fsdp = config("trl", fsdp="full_shard", gradient_accumulation_steps=2, **FULL)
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
        ("llamafactory", {"use_galore": True}, "use_galore"),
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


def test_fsdp_keeps_float32_weights_only_under_mixed_precision(config, memory):
    pure = config("llamafactory", finetuning_type="full", pure_bf16=True, fsdp="full_shard")
    assert each_parameter(memory(pure, "2x H100")[0], "weights", "optimizer") == [1, 2]


def test_the_optimizers_step_can_be_the_peak(config, memory):
    project = config("trl", optim="adamw_torch", **FULL)
    assert each_parameter(memory(project)[0], "gradients", "optimizer", "update") == [2, 4, 2]
    project.set(deepspeed={"zero_optimization": {"stage": 2}})
    assert each_parameter(memory(project, "2x H100")[0], "optimizer", "update") == [6, 5]


def test_fsdp1_keeps_the_layers_inputs_under_reentrant_checkpointing(config, memory):
    settings = {"fsdp": "full_shard", "bf16": True, "cutoff_len": 2048, "enable_liger_kernel": True}
    project = config("llamafactory", **settings)
    leaking = memory(project, "2x H100")[0]["activations"]
    project.set(use_reentrant_gc=False)
    inputs = 22 * 2 * 2048 * 2048 * 2
    assert leaking - memory(project, "2x H100")[0]["activations"] == inputs


def test_a_paged_optimizer_gives_way(config, memory):
    project = config("trl", optim="paged_adamw_32bit", **FULL)
    figures, finding = memory(project, "RTX 3070")
    assert (finding["status"], "page to RAM" in finding["detail"]) == ("warn", True)
    assert figures["needed"] < figures["available"]


def test_offloading_takes_its_part_off_the_gpu(config, memory):
    project = config("trl", max_length=2048, dtype="bfloat16", bf16=True)
    kept = memory(project)[0]["activations"]
    project.set(activation_offloading=True)
    assert kept - memory(project)[0]["activations"] == pytest.approx(20 * 2 * 2048**2 * 2, rel=0.1)
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    figures, _ = memory(config("trl", deepspeed={"zero_optimization": zero}, **FULL))
    assert each_parameter(figures, "gradients", "optimizer") == [0, 0]
    assert memory.report["options"][0]["seconds"] > 0


@pytest.mark.parametrize(
    ("trainer", "changes", "each"),
    [
        ("llamafactory", {"finetuning_type": "freeze", "freeze_trainable_layers": 2}, 8),
        ("axolotl", {"adapter": None, "unfrozen_parameters": ["^model.layers.2[01].*"]}, 4),
    ],
)
def test_only_what_is_unfrozen_has_an_optimizer(config, memory, trainer, changes, each):
    layer = 2048 * (2 * 2048 + 2 * 256 + 3 * 5632 + 2)
    assert memory(config(trainer, bf16=True, **changes))[0]["optimizer"] == 2 * layer * each


def test_evaluation_is_the_peak_where_only_training_fuses_its_loss(config, memory):
    settings = {"enable_liger_kernel": True, "val_size": 8, "eval_strategy": "epoch"}
    project = config("llamafactory", bf16=True, cutoff_len=2048, **settings)
    _, finding = memory(project, "RTX 3070")
    assert (finding["status"], memory.report["peak_at"]) == ("fail", "evaluation")
    assert finding["fix"].startswith("set per_device_eval_batch_size: 4, which needs")
    project.apply(finding["fix"])
    assert memory(project, "RTX 3070")[1]["status"] == "pass"


@pytest.mark.parametrize(
    ("trainer", "changes", "fused"),
    [
        ("llamafactory", {"per_device_train_batch_size": 4, "cutoff_len": 2048}, "enable_liger"),
        ("axolotl", {"micro_batch_size": 4, "sequence_len": 2048, "sample_packing": True,
                     "gradient_checkpointing": True}, "plugins: ["),
    ],
)  # fmt: skip
def test_logits_get_a_fused_loss_which_needs_what_was_said(
    config, memory, small_project, trainer, changes, fused
):
    small_project.edit("config.json", vocab_size=150_000)
    project = config(trainer, bf16=True, **changes)
    _, finding = memory(project, "RTX 4080")
    first, second = finding["fix"].split("; or ")
    assert first.startswith(f"set {fused}")
    assert "batch_size: 2 and gradient_accumulation_steps: 2," in second
    project.apply(first)
    figures, finding = memory(project, "RTX 4080")
    assert finding["status"] == "pass"
    assert f"needs {figures['total'] / 2**30:.1f} GiB" in first


def test_the_table_has_cards_that_fit_after_a_remedy(config, memory):
    project = config(
        "axolotl", bf16=True, micro_batch_size=16, sequence_len=2048, sample_packing=True
    )
    memory(project, "RTX 3070")
    options = {option["card"]: option for option in memory.report["options"]}
    assert options["B200 180GB"]["settings"] == {}
    assert options["RTX 4090 24GB"]["seconds"] > options["H100 80GB"]["seconds"]
    project.set(**(small := options["RTX 4090 24GB"])["settings"])
    figures, finding = memory(project, "RTX 4090")
    assert (finding["status"], figures["total"]) == ("pass", small["memory"])


@pytest.mark.slow
def test_llamafactory_gives_gemma_2_eager_attention_and_some_models_no_liger(
    config, memory, small_project
):
    project = config("llamafactory", bf16=True, cutoff_len=2048, enable_liger_kernel=True)
    fused = memory(project)[0]
    small_project.edit("config.json", model_type="gemma2")
    assert memory(project)[0]["activations"] - fused["activations"] > 2 * 32 * 2048**2 * 4
    small_project.edit("config.json", model_type="olmo")
    assert memory(project)[0]["logits"] > 4096 * 32000 * 4 > fused["logits"]


def test_axolotl_keeps_experts_in_float32_unless_it_quantizes_them(config, memory, small_project):
    small_project.edit("config.json", model_type="mixtral", num_local_experts=8)
    project = config("axolotl", adapter="qlora", load_in_4bit=True, gradient_checkpointing=True,
                     bf16=True, pad_to_sequence_len=True)  # fmt: skip
    figures, finding = memory(project, "RTX 4090")
    assert figures["weights"] > 4 * 22 * 8 * 3 * 2048 * 5632
    assert finding["fix"].startswith("set quantize_moe_experts: true,")
    project.apply(finding["fix"])
    assert memory(project, "RTX 4090")[1]["status"] == "pass"


def test_grpo_holds_a_cache_of_what_it_generates_or_vllms_share(config, memory, small_project):
    write_lines(small_project.train, ({"prompt": f"What is {n}?"} for n in range(64)))
    batch = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 64}
    settings = {"num_generations": 8, "max_completion_length": 2048, "dtype": "bfloat16"}
    project = config("trl", bf16=True, **batch, **settings)
    figures, _ = memory(project)
    assert figures["generation"] == pytest.approx(64 * 2048 * 22 * 2 * 256 * 2, rel=0.06)
    project.set(use_vllm=True, vllm_gpu_memory_utilization=0.5)
    figures, _ = memory(project)
    assert figures["vllm"] == figures["available"] // 2
    project.set(vllm_gpu_memory_utilization=0.01)
    assert "raise vllm_gpu_memory_utilization" in memory(project)[1]["fix"]


def test_axolotls_batch_size_is_no_accumulation(config):
    finding = config("axolotl", batch_size=16).preflight().check("config.bad-value")
    assert (finding["status"], "gradient_accumulation_steps: 8" in finding["fix"]) == ("warn", True)


@pytest.mark.parametrize(
    ("sizes", "length", "gb"),
    [((4096, 14336, 32, 32), 21_848, 12), ((4096, 14336, 32, 32), 342_733, 80),
     ((8192, 28672, 80, 64), 12_106, 48), ((8192, 28672, 80, 64), 89_389, 80)],
)  # fmt: skip
def test_unsloths_longest_rows_fill_the_card(config, memory, small_project, sizes, length, gb):
    """As in its benchmarks of Llama 3.1 8B and 3.3 70B."""
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    shape = dict(zip(names, sizes, strict=True), num_key_value_heads=8, head_dim=128)
    small_project.edit("config.json", vocab_size=128256, **shape)
    project = config(
        "llamafactory", use_unsloth=True, quantization_bit=4, lora_rank=32, bf16=True, packing=True,
        optim="adamw_8bit", cutoff_len=length, per_device_train_batch_size=1, flash_attn="fa2",
    )  # fmt: skip
    print(total := memory(project, "B200")[0]["total"] / 2**30)
    assert total == pytest.approx(gb, rel=0.1)
