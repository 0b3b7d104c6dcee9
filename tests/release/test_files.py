"""What earlier releases stored still opens, whole."""

import json
import platform
import shutil

import pytest

from gpuready import telemetry
from release import archives
from standins.wheels import stack_wheels, torch_wheels


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The working folder: a project that the release prepared, trained and exported."""
    root = archives.unpack(archives.read_archive("project"), tmp_path / "project")
    monkeypatch.chdir(root)
    return root


def test_its_recipes_are_valid(gpuready, tmp_path):
    recipes = archives.read_archive("recipes")
    archives.unpack(recipes, tmp_path)
    for name in recipes:
        result = gpuready(
            "preflight", "--quick", "--only", "config.recipe", "--config", name, "--json"
        )
        assert (result.code, result.check("config.recipe")["status"]) == (0, "pass"), name


def test_its_prepared_data_is_still_fresh(stored, gpuready):
    before = archives.files_in(stored / "data")
    check = ["preflight", "--quick", "--device", "cpu", "--only", "data,corpus", "--json"]
    assert gpuready(*check).raised == {}
    assert gpuready("prepare", "--json").json["unchanged"]
    assert archives.files_in(stored / "data") == before
    with (stored / "raw.jsonl").open("a", encoding="utf-8") as source:
        source.write('{"prompt": "a", "completion": "b"}\n')
    assert "data.stale" in gpuready(*check).raised
    assert gpuready("prepare", "--json").json["read"] == 21


@pytest.mark.slow
def test_its_checkpoint_resumes_to_the_same_losses(stored, gpuready, warm_workers):
    """With dropout turned off, because its masks are drawn differently now."""
    run = stored / "outputs/run"
    unbroken = json.loads((run / "summary.json").read_bytes())
    # What is left is what a kill after step 4 would have left.
    for later in ("checkpoint-6", "adapter", "export"):
        shutil.rmtree(run / later)
    for later in ("summary.json", "loss.svg"):
        (run / later).unlink()
    for file in (run / "run.json", run / "checkpoint-4/adapter_config.json"):
        file.write_text(file.read_text().replace('dropout": 0.05', 'dropout": 0.0'))
    checkpoint = archives.files_in(run / "checkpoint-4")

    flags = ["--set", "lora.dropout=0.0", "--device", "cpu", "--python", warm_workers, "--json"]
    result = gpuready("train", "--resume", *flags)
    assert result.code == 0, result.out + result.err
    assert "step 4/6" not in result.err
    assert "step 5/6" in result.err
    # The new figures are what the release itself gives when it resumes in this way.
    expected = dict(unbroken["losses"]) | {5: 5.951344, 6: 5.807233}
    assert dict(result.json["losses"]) == pytest.approx(expected, rel=1e-4)
    assert result.json["eval_loss_after"] == pytest.approx(5.833884, rel=1e-4)
    assert archives.files_in(run / "checkpoint-4") == checkpoint


def test_its_export_is_replaced_and_the_users_files_stay(stored, gpuready):
    folder = stored / "outputs/run/export"
    mine = {"Modelfile": b"mine", "notes/a.txt": b"also mine"}
    archives.unpack(mine, folder)
    assert gpuready("export", "--model", "model", "--out", folder, "--quant", "f16").code == 0
    after = archives.files_in(folder)
    assert mine.items() <= after.items()
    assert [name for name in after if name.endswith(".gguf")] == ["model-f16.gguf"]
    assert after["model.safetensors"] == (stored / "model/model.safetensors").read_bytes()


def repaired(environment, state):
    """Puts the environment in that state, and returns its files before the repair."""
    trees = {"before": {}, "finished": {}, "interrupted": {}}
    for name, content in archives.read_archive("repairs").items():
        tree, _, path = name.partition("/")
        trees[tree][path] = content
    archives.unpack(trees[state], environment.site)
    return trees["before"]


def installed(environment):
    files = archives.files_in(environment.site)
    return {name: data for name, data in files.items() if not name.startswith(".gpuready-repair")}


def test_its_finished_repair_can_be_undone(gpuready, machine, environment):
    before = repaired(environment, "finished")
    assert "torch-2.5.1+cu121" in environment.packages()
    assert gpuready("fix-torch", "--undo", "--python", environment.python).code == 0
    assert installed(environment) == before


def test_its_interrupted_repair_is_noticed_and_rolled_back(gpuready, machine, environment, index):
    before = repaired(environment, "interrupted")
    report = gpuready("preflight", "--quick", "--python", environment.python, "--json")
    assert "interrupted" in report.check("torch.damaged")["detail"]
    gpuready("fix-torch", "--python", environment.python)  # with no terminal, it goes no further
    assert installed(environment) == before


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the baseline is an x86-64 program")
def test_its_baseline_is_raced_and_its_history_goes_on(stored, gpuready, torch_python):
    file = stored / ".gpuready/regression/history.jsonl"
    file.write_bytes(file.read_bytes().replace(b"MACHINE", archives.this_machine().encode()))
    entry = json.loads(earlier := file.read_bytes())
    result = gpuready("regress", "--python", torch_python, "--json")
    assert "against the saved baseline: decode" in result.check("engine.baseline")["detail"]
    first, _ = result.json["models"][0]["history"]
    assert entry.items() <= first.items()
    assert file.read_bytes().startswith(earlier)
    assert result.json["verdict"] == "passed"


def test_its_run_is_still_the_same_run(stored, gpuready, environment):
    """The stored identity is accepted. Stand-ins cannot rehearse, but nothing is left to train."""
    environment.install(*torch_wheels("2.5.1+cu121"), *stack_wheels())
    flags = ["--device", "cpu", "--python", environment.python, "--json"]
    unproven = ",".join(gpuready("preflight", *flags).raised)
    before = archives.files_in(stored / "outputs/run/adapter")
    result = gpuready("train", "--resume", "--ignore", unproven, *flags)
    assert (result.code, result.json.get("steps")) == (0, 6), result.out
    assert archives.files_in(stored / "outputs/run/adapter") == before


def test_its_telemetry_is_parsed_to_the_same_values(stored, gpuready):
    run = telemetry.parse_run((stored / "engine.log").read_text(encoding="utf-8"))
    assert run["parsed"] >= {"latency", "load", "profile", "time_shares", "tok_s", "verdict"}
    assert run["tok_s"] == pytest.approx(44153.3594)
    assert run["profile"] == pytest.approx(
        {"disk": 0, "expert_matmul": 0, "attention": 2.4589e-5, "lm_head": 1.0699e-5,
         "other": 3.246e-5}
    )  # fmt: skip
    assert run["latency"]["p50_ms"] == pytest.approx(0.013839)
    assert run["load"]["layers"] == 2
    assert gpuready("telemetry", "engine.log", "--json").json["verdict"] == "parsed"


def fields(value, path=""):
    """Each field of a JSON value with its type, as in `checks[].where[].line: number`."""
    if isinstance(value, dict):
        inner = (fields(item, f"{path}.{key}".lstrip(".")) for key, item in value.items())
        return {path}.union(*inner) - {""}
    if isinstance(value, list):
        return {path}.union(*(fields(item, f"{path}[]") for item in value))
    kind = {str: "text", bool: "boolean", int: "number", float: "number"}.get(type(value))
    return {path, f"{path}: {kind}"} if kind else {path}


def test_its_report_has_todays_format(stored, gpuready, environment):
    """Only users' programs read a report, so one program must be able to read both."""
    then = json.loads((archives.HERE / "report.json").read_bytes())
    environment.install(*torch_wheels("2.5.1+cu121"), *stack_wheels())
    with (stored / "data/train.jsonl").open("a", encoding="utf-8") as rows:
        rows.write("{\n")
    flags = ["--quick", "--device", "cpu", "--python", environment.python, "--json"]
    now = gpuready("preflight", *flags).json
    assert now["schema"] == then["schema"]
    assert fields(then) - fields(now) == set()
