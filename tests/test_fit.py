"""`fit`, for a model of 8 billion parameters that is only a config.json."""

import json

import pytest
import yaml

from standins.project import write_lines

LLAMA = {
    "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
    "max_position_embeddings": 8192, "tie_word_embeddings": False,
}  # fmt: skip


@pytest.fixture
def fit(gpuready, small_project, warm_workers, catalog):
    (small_project.model / "model.safetensors").unlink()
    (small_project.model / "config.json").write_text(json.dumps(LLAMA))
    return lambda *flags: gpuready("fit", "model", "--python", warm_workers, "--json", *flags)


def test_the_cheapest_comes_first(fit, small_project):
    result = fit()
    options = result.json["options"]
    costs = [option["cost"] for option in options]
    priced = sorted(cost for cost in costs if cost is not None)
    assert costs[: len(priced)] == priced
    first = options[0]
    assert (first["card"], first["gpus"], first["cloud"]) == ("RTX 4090 24GB", 1, "vast")
    assert first["cost"] == pytest.approx(0.4 * first["seconds"] / 3600, rel=0.01)
    assert first["spot_cost"] == pytest.approx(0.75 * first["cost"], rel=0.01)
    on_a_t4 = {o["method"]: o["gpus"] for o in options if o["card"] == "T4 16GB"}
    assert (on_a_t4["qlora"], on_a_t4["lora"] > 1, "full" in on_a_t4) == (1, True, False)
    assert result.json["prices"]["date"] in result.err
    assert max(map(len, result.err.splitlines())) <= 80
    assert not (small_project.root / ".gpuready").exists()


@pytest.mark.parametrize("method", ["qlora", "full"])
def test_the_preflight_agrees_with_its_settings(fit, gpuready, small_project, warm_workers, method):
    options = fit("--method", method, "--batch", "24", "--prices", "none").json["options"]
    assert {option["cost"] for option in options} == {None}
    option = max(options, key=lambda option: option["gpus"])
    settings, cards = option["settings"], f"{option['gpus']}x {option['card']}"
    each_gpu = settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"]
    assert each_gpu * option["gpus"] == 24
    (small_project.root / "trl.yaml").write_text(yaml.safe_dump(settings | {"max_steps": 5}))
    flags = ("--for-gpu", cards, "--python", warm_workers, "--only", "run.memory,config.keys")
    report = gpuready("preflight", "--config", "trl.yaml", "--json", *flags)
    assert report.check("config.keys")["status"] == report.check("run.memory")["status"] == "pass"
    assert report.json["memory"]["total"] == option["memory"]


def test_without_the_catalog_there_are_hours_and_no_dollars(fit, catalog):
    catalog.pages.clear()
    result = fit("--method", "lora", "--tokens", "20M")
    assert (result.code, "$" in result.err, "could not be fetched" in result.err) == (
        0,
        False,
        True,
    )
    half = fit("--method", "lora").json["options"][0]["seconds"]
    assert result.json["options"][0]["seconds"] == pytest.approx(2 * half, rel=0.02)


def test_data_gives_the_length_and_the_tokens(fit, small_project):
    rows = ({"instruction": "Say it.", "output": "oak " * n} for n in (10, 20, 300))
    write_lines(small_project.root / "alpaca.jsonl", rows)
    whole = fit("--method", "lora", "--data", "alpaca.jsonl").json
    assert 300 < whole["length"] < whole["tokens"] < 2 * whole["length"]
    cut = fit("--method", "lora", "--data", "alpaca.jsonl", "--length", "200").json
    assert (cut["length"], whole["tokens"] - cut["tokens"]) == (200, whole["length"] - 200)


def test_a_model_that_nothing_holds(fit, small_project):
    small_project.edit("config.json", intermediate_size=2**20)
    result = fit("--method", "full")
    assert (result.code, result.json["options"]) == (1, [])


@pytest.mark.parametrize(
    "flags",
    [("--method", "dora"), ("--length", "0"), ("--batch", "x"), ("--tokens", "-5"),
     ("--tokens", "1e99"), ("--data", "none.jsonl"), ("--prices", "none.csv")],
)  # fmt: skip
def test_bad_flags_are_refused_with_a_remedy(fit, flags):
    result = fit(*flags)
    assert (result.code, bool(result.json["fix"])) == (1, True)


def test_the_preflight_takes_prices_when_asked_and_its_own_price_wins(
    gpuready, small_project, warm_workers, catalog
):
    def report(*flags):
        given = ("--for-gpu", "RTX 4090", "--python", warm_workers, "--only", "run.memory,run.time")
        found = gpuready("preflight", "--json", *given, *flags).json
        prices = {option["card"]: option["price"] for option in found["options"]}
        return found["estimate"]["cost"], prices["RTX 4090 24GB"], prices["A100 80GB"]

    assert (report(), catalog.asked) == ((None, None, None), [])
    cost, *prices = report("--prices", "skypilot")
    assert prices == [0.4, 1.1]
    assert report("--prices", "skypilot", "--price", "4") == (
        pytest.approx(10 * cost, 0.01),
        4,
        1.1,
    )
