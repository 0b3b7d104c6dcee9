"""A user's export is judged on their own eval rows."""

import json

import numpy as np
import pytest

from gpuready.engine.convert import convert
from gpuready.engine.tiny import DENSE, write_tiny
from gpuready.machine.interpreter import read_interpreter
from gpuready.project import Project
from gpuready.regression import checks, cuda, eval_rows, quantization
from gpuready.regression.fixtures import open_fixture
from gpuready.regression.native import Native
from gpuready.telemetry.thresholds import Thresholds

LENGTH = 300


@pytest.fixture
def exported(tmp_path, monkeypatch):
    monkeypatch.setattr(eval_rows, "_MOST_POSITIONS", 150)
    recipe = f"model: {{base_model: export, max_seq_length: {LENGTH}}}\n"
    (tmp_path / "config.yaml").write_text(recipe + "data: {dataset_path: train.jsonl}\n")
    rows = [
        {
            "messages": [
                {"role": "user", "content": "Say it"},
                {"role": "assistant", "content": text},
            ]
        }
        for text in ("it", "a long answer " * 40, "it again")
    ]
    (tmp_path / "eval.jsonl").write_text("\n".join([*map(json.dumps, rows), "{}"]))
    folder = write_tiny(tmp_path / "export", DENSE)
    convert(folder, folder / "model-q4_0.gguf", "q4_0")
    (folder / "export.json").write_text("{}")
    return Project(tmp_path, tmp_path / "config.yaml")


def test_its_own_file_is_judged_on_its_rows_and_the_cost_is_told(exported, cpu, warm_workers):
    fixture = open_fixture(exported, "export")
    assert fixture.model == exported.root / "export/model-q4_0.gguf"
    assert (len(fixture.eval_rows.ids), len(fixture.eval_rows.ids[0])) == (3, LENGTH)
    adapter = Native(cpu, fixture, Thresholds(), read_interpreter(warm_workers))
    assert checks.oracle.judge(adapter).status == "pass"
    rows = adapter.comparisons[-1]
    assert (rows.label, rows.positions) == (
        "q4_0 on the eval rows",
        len(fixture.eval_rows.targets()),
    )
    finding = checks.quantization.judge(adapter)
    assert finding.status == "pass"
    assert "on 3 eval rows of up to 300 tokens, q4_0 is 0.0" in finding.detail
    assert "the loss goes from" in finding.detail


def test_the_loss_is_of_the_trained_tokens_and_a_large_cost_warns(exported):
    fixture = open_fixture(exported, "export")
    targets = fixture.eval_rows.targets()
    assert None in targets
    sure, flat = np.zeros((2, len(targets), DENSE["vocab_size"]), np.float32)
    sure[range(len(targets)), [target or 0 for target in targets]] = 50
    finding = quantization.judge(fixture, flat, sure)
    assert (finding.status, finding.code) == ("warn", "engine.lossy-quantization")
    assert f"from 0.000 to {np.log(DENSE['vocab_size']):.3f}" in finding.detail.replace("-0", "0")
    assert "--quant q8_0" in finding.fix


def test_each_target_follows_its_position(monkeypatch):
    monkeypatch.setattr(eval_rows, "_MOST_POSITIONS", 4)
    rows = eval_rows.EvalRows([[10, 11, 12, 13, 14], [20, 21]], [b"\0\0\0\1\1", b"\1\1"])
    assert (rows.every, rows.targets()) == (2, [None, 13, None, None])


def test_a_device_is_judged_on_those_rows_too(exported, emulated, monkeypatch):
    monkeypatch.setattr(cuda.CudaFacts, "suite", [])
    monkeypatch.setattr(cuda, "wrong_operations", lambda _: None)
    monkeypatch.setattr(
        cuda, "build", lambda *_, **__: cuda.Build(emulated.path, "emulated", False)
    )
    facts = cuda.CudaFacts(exported, Thresholds(), "export", device_backend="emulated")
    assert cuda.agreement.judge(facts).status == "pass"
    assert facts.comparisons["export"][-1].label.endswith("eval rows")
