import itertools
import re
import statistics
from dataclasses import replace

import pytest

import gpuready as api
from gpuready.catalog.cards import CARDS, find_card
from gpuready.catalog.speeds import FLOAT32_TFLOPS, SOUND_CARDS
from gpuready.checks import duration
from gpuready.facts import Facts, Options
from gpuready.plan.estimate.pace import duration as spelt
from gpuready.plan.estimate.published import published_pace, speeds_of
from gpuready.plan.estimate.timed import timed_pace, timing_request
from gpuready.plan.estimate.work import Sequences, Size, Work
from gpuready.project import Project
from gpuready.workers import client
from standins.project import chat, write_lines
from standins.trainers import TrainerProject

# Layers, width, the MLP's width, the keys' width and the vocabulary.
MODELS = {
    "Qwen 1.8B": (24, 2048, 5504, 2048, 151936),
    "Qwen 7B": (32, 4096, 11008, 4096, 151936),
    "Qwen 14B": (40, 5120, 13696, 5120, 152064),
    "Llama 8B": (32, 4096, 14336, 1024, 128256),
    "Llama 70B": (80, 8192, 28672, 1024, 128256),
    "Llama 405B": (126, 16384, 53248, 1024, 128256),
}
# Tokens a second with LoRA and QLoRA, from the READMEs of QwenLM/Qwen and pytorch/torchtune.
PUBLISHED = [
    ("Qwen 1.8B", "A100 80GB", 1, 1, 256, 2048, 1463),
    ("Qwen 1.8B", "A100 80GB", 1, 1, 2048, 9638, 8192),
    ("Qwen 7B", "A100 80GB", 1, 1, 256, 1707, 683),
    ("Qwen 7B", "A100 80GB", 1, 1, 1024, 2926, 2341),
    ("Qwen 7B", "A100 80GB", 1, 1, 2048, 3151, 2341),
    ("Qwen 7B", "A100 80GB", 1, 1, 8192, 3077, 2939),
    ("Qwen 14B", "A100 80GB", 1, 1, 256, 1280, 386),
    ("Qwen 14B", "A100 80GB", 1, 1, 2048, 1950, 1388),
    ("Llama 70B", "A100 80GB", 8, 2, 2048, 3497, None),
    ("Llama 405B", "A100 80GB", 8, 2, 2048, None, 653),
    ("Llama 8B", "RTX 4090", 1, 2, 2048, 3083, 2413),
]
ELSEWHERE = ("--for-gpu", "RTX 4090")


def size_of(model):
    layers, width, mlp, keys, vocabulary = MODELS[model]
    parameters = layers * width * (2 * width + 2 * keys + 3 * mlp)
    return Size(layers, width, vocabulary, parameters, parameters)


def plan_for(card="A100 80GB", count=1, batch=1, *overrides):
    given = [f"training.per_device_train_batch_size={batch}", *overrides]
    project = Project.find(overrides=["training.gradient_checkpointing=true", *given])
    return Facts(project, Options(device="cpu", for_gpu=find_card(card), gpu_count=count)).plan


def even(rows, length):
    return Sequences({length: rows}, rows * length, rows * length)


def test_the_range_covers_the_published_runs(small_project):
    for model, card, count, batch, length, *speeds in PUBLISHED:
        for four_bit, speed in enumerate(speeds):
            sharding = f"training.sharding={'fsdp' if count > 1 else 'none'}"
            plan = plan_for(
                card, count, batch, f"quantization.load_in_4bit={bool(four_bit)}", sharding
            )
            work = Work(plan, size_of(model), even(1600, length))
            time = published_pace(work, find_card(card)).estimate(work)
            if speed:
                print(model, card, length, four_bit, f"{time.tokens / speed / time.seconds:.2f}")
                least = (
                    0.6 * time.seconds if model.startswith("Llama") else time.range[0]
                )  # compiled
                assert least < time.tokens / speed < time.range[1], (model, length)
                assert time.range[1] / time.range[0] < (4 if count == 1 else 6)


def test_padding_is_that_of_batches_drawn_at_random(small_project):
    lengths = [10, 10, 30, 200]
    sequences = Sequences({10: 200, 30: 100, 200: 100}, 25_000, 5_000)
    ours = Work(plan_for(batch=4), size_of("Qwen 7B"), sequences)
    padded = replace(ours, plan=replace(ours.plan, is_lean=False))
    longest = statistics.mean(map(max, itertools.product(lengths, repeat=4)))
    assert (ours.batch.tokens, ours.batch.head_tokens) == pytest.approx((250, 50))
    assert (padded.batch.tokens, padded.batch.head_tokens) == pytest.approx((4 * longest,) * 2)
    assert replace(ours, plan=replace(padded.plan, fills_rows=True)).batch.tokens == 4 * 128
    assert ours.tokens == padded.tokens == 3 * 25_000


def test_a_short_last_step_and_more_gpus_are_counted(small_project):
    plan = plan_for("A100", 2, 4, "training.gradient_accumulation_steps=4")
    work = Work(plan, size_of("Qwen 7B"), even(36, 100))
    assert (work.steps, work.batches, work.tokens) == (6, 15, 3 * 3600)


def test_only_the_experts_in_use_and_the_text_model_count():
    text = {"num_hidden_layers": 1, "hidden_size": 8, "vocab_size": 100}
    config = {"text_config": text | {"num_experts": 8, "num_experts_per_tok": 2}}
    shapes = {
        "model.embed_tokens.weight": (100, 8),
        "model.layers.0.mlp.experts.up_proj": (8, 10, 8),
        "model.layers.0.mlp.shared_experts.up_proj.weight": (10, 8),
        "model.layers.0.self_attn.q_proj.weight": (32, 1),  # 64, in 4 bits
        "model.layers.0.self_attn.q_proj.weight.absmax": (1,),
        "vision_tower.layers.0.fc.weight": (50, 50),
    }
    assert Size.of(config, shapes) == Size(1, 8, 100, 640 + 80 + 64, 160 + 80 + 64)


def test_a_large_model_is_sampled_and_scaled(small_project):
    facts = Facts(Project.find(), Options(device="cpu"))
    work = Work(facts.plan.with_batch(1), size_of("Llama 8B"), even(10, 2048))
    sample = timing_request(work, facts.model)
    assert (sample["layers"], sample["rows"], sample["length"]) == (1, 1, 128)
    # On a machine that does 10^11 FLOP a second, whatever the shape.
    layer = 128 * work.layer_flops(128) / 32
    head = sample["head_tokens"] * sample["vocabulary"] * 4 * 4096
    pace = timed_pace(work, sample, {"layers": layer / 1e11, "head": head / 1e11, "optimizer": 1})
    whole = 2048 * (work.layer_flops(2048) + work.head_flops) / 1e11
    assert (pace.batch_seconds, pace.update_seconds) == (pytest.approx(whole, rel=1e-4), 32)


def test_every_card_with_speeds_can_be_named():
    named = {speeds.name for card in CARDS if (speeds := speeds_of(card))}
    assert named == {card.name for card in SOUND_CARDS}
    assert {re.sub(r" \d+GB", "", name) for name in named} == set(FLOAT32_TFLOPS)
    assert speeds_of(find_card("A100 40GB")).bandwidth < speeds_of(find_card("A100 80GB")).bandwidth


def test_times_read_well():
    assert [*map(spelt, (0.2, 89, 600, 7200, 4e6))] == ["1 s", "89 s", "10 min", "2.0 h", "1,111 h"]


@pytest.fixture
def judge(small_project):
    """The check alone, without the rehearsal and the trace that come before it."""

    def run(*overrides, config=None, **options):
        project = Project.find(config, overrides=overrides)
        return duration.estimate.run(Facts(project, Options(device="cpu", **options)))

    return run


def test_a_price_gives_the_cost(gpuready, small_project, torch_python):
    given = ("--quick", "--only", "run.time", "--python", torch_python, "--price", "$3600")
    result = gpuready("preflight", "--json", *ELSEWHERE, *given)
    estimate, detail = result.json["estimate"], result.check("run.time")["detail"]
    assert (result.code, estimate["basis"]) == (0, "published speeds")
    assert estimate["range"][0] < estimate["cost"] == estimate["seconds"] < estimate["range"][1]
    assert estimate["step_seconds"] == pytest.approx(estimate["seconds"] / 120, rel=0.01)
    assert all(words in detail for words in ("120 steps", "$", "RTX 4090", "mag-/gpu_benchmark"))
    assert "--price 3600" in result.json["next"]
    lengths = Facts(Project.find(), Options(device="cpu")).data.scans[0].summary.lengths
    assert estimate["tokens"] == 3 * sum(length * count for length, count in lengths.items())


@pytest.mark.parametrize("price", ["-1", "nan", "1e999", "0,69", "", "cheap"])
def test_a_bad_price_is_refused(small_project, price):
    with pytest.raises(api.UserError, match="--price cannot be"):
        api.preflight(price=price)


def test_other_trainers_plans_are_estimated(judge, gpuready, small_project):
    write_lines(small_project.train, map(chat, range(400)))
    card = find_card("RTX 4090")

    def estimate(trainer, **changes):
        TrainerProject(small_project, gpuready, None, trainer, {"bf16": True, **changes})
        return judge(config="run.yaml", for_gpu=card).figures["estimate"]

    assert all(estimate(trainer)["seconds"] > 0 for trainer in ("axolotl", "llamafactory"))
    padded, packed = estimate("trl"), estimate("trl", packing=True)
    assert packed["tokens"] == pytest.approx(padded["tokens"], rel=0.01)
    assert packed["seconds"] < 0.6 * padded["seconds"]


def test_what_cannot_be_estimated_is_skipped_with_the_reason(judge, gpuready, small_project):
    card = find_card("RTX 4090")
    TrainerProject(small_project, gpuready, None, "axolotl", {})
    findings = {
        "RTX 3060": judge(for_gpu=find_card("RTX 3060")),
        "rows is unknown": judge("data.dataset_path=none.jsonl", for_gpu=card),
        "peft_use_dora": judge("peft_use_dora=true", config="run.yaml", for_gpu=card),
        "quick": judge(quick=True),
        "the run itself": judge(estimates_time=False),
    }
    for words, finding in findings.items():
        assert (finding.status, words in finding.detail) == ("skip", True), finding


def test_layers_are_timed_again_for_another_run(judge, small_project, warm_workers, monkeypatch):
    calls, call = [], client.call
    monkeypatch.setattr(client, "call", lambda *a, **k: calls.append(a[1].module) or call(*a, **k))
    for overrides in ([], [], ["quantization.load_in_4bit=true"]):
        finding = judge(*overrides, python=str(warm_workers))
        assert finding.detail.endswith("2 layers of 2 timed on this CPU"), finding
        assert finding.figures["estimate"]["basis"] == "timed layers"
    assert calls.count("timing") == 2
    small_project.edit("config.json", model_type="no-such-model")
    finding = judge(python=str(warm_workers))
    assert (finding.status, "could not be timed" in finding.detail) == ("skip", True)


def test_float32_and_a_cards_form_have_speeds_of_their_own(small_project):
    def seconds(card, *overrides):
        work = Work(plan_for(card, 1, 4, *overrides), size_of("Llama 8B"), even(160, 2048))
        return published_pace(work, find_card(card)).estimate(work).seconds

    assert seconds("H100 PCIe") > 1.5 * seconds("H100")
    assert seconds("H100", "training.bf16=false", "training.fp16=false") > 5 * seconds("H100")
    assert speeds_of(find_card("A100 MIG 1g.10gb")) is None
    assert speeds_of(find_card("RTX 4090 Laptop GPU 16GB")) is None


def test_with_unread_rows_the_steps_and_the_limit_give_a_time(judge):
    given = ("data.dataset_path=none.jsonl", "training.max_steps=10")
    detail = judge(*given, for_gpu=find_card("RTX 4090")).detail
    assert detail.startswith("10 steps")
    assert "if every row has 128" in detail
