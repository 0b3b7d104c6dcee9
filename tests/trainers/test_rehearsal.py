"""The real TRL under the observer. test_real_trainers.py has the other trainers."""

import pytest

from gpuready.observe.sandbox import Sandbox, can_confine
from standins.project import chat, turns, write_lines
from standins.trainers import ABSENT

LONG_RUN = {
    "max_steps": 20_000, "warmup_steps": 100, "save_steps": 5000, "eval_steps": 2500,
    "eval_strategy": "steps", "save_total_limit": 2, "load_best_model_at_end": True,
    "test_split_size": 0.2,
}  # fmt: skip
SAVE = """
import sys, transformers as T
config = T.AutoConfig.from_pretrained(sys.argv[1])
T.AutoModelForCausalLM.from_config(config).save_pretrained(sys.argv[1])
"""
JUDGED = "run.rehearsal,data.batches,run.result"


@pytest.fixture
def trl(config, warm_workers):
    def project(**changes):
        made = config("trl", **changes)
        made.python = warm_workers
        return made

    return project


def rehearse(project, *flags, only=JUDGED):
    return project.preflight(only, *flags, quick=False)


def contents(folder):
    files = (path for path in folder.rglob("*") if ".gpuready" not in path.parts)
    return {path: path.is_file() and path.read_bytes() for path in files}


def test_a_long_run_is_followed_to_its_push_and_changes_nothing(
    config, torch_python, hub, monkeypatch
):
    """In a fresh interpreter, as a user's is."""
    project = config("trl", **LONG_RUN, push_to_hub=True, hub_model_id="me/tuned")
    project.python = torch_python
    monkeypatch.setenv("HF_TOKEN", "hf_x")
    before = contents(project.root)
    result = rehearse(project)
    assert (result.code, result.raised) == (0, {}), result.json["summary"]
    assert {
        "the first step", "the first evaluation", "the first checkpoint", "resuming",
        "the last step", "loading the best model", "the final save", "the push",
    } <= set(result.json["rehearsal"]["reached"])  # fmt: skip
    assert any("me/tuned" in send for send in result.json["rehearsal"]["sends"])
    assert [request for request in hub.requests if request[0] not in ("GET", "HEAD")] == []
    assert contents(project.root) == before


def test_long_chats_whose_earlier_answers_end_can_learn_to_stop(trl):
    project = trl(max_length=64)
    rows = ({"messages": turns(f"{n}", "oak", "elm", "elm " * 200)} for n in range(12))
    write_lines(project.project.train, rows)
    assert rehearse(project).raised == {}


def test_a_late_death_is_named_with_its_real_step(trl):
    project = trl(**LONG_RUN, metric_for_best_model="accuracy")
    finding = rehearse(project).check("config.bad-value")
    assert "the first evaluation (step 2,500 of 20,000)" in finding["detail"]
    assert finding["where"][0]["line"] == project.line_of("metric_for_best_model")


def test_weights_that_never_move_fail(trl):
    assert rehearse(trl(learning_rate=0.0)).raised == {"run.nothing-learnt": "fail"}


def test_the_batches_give_the_tokens_and_the_padding(trl):
    project = trl(per_device_train_batch_size=2)
    write_lines(project.project.train, [{"text": "red"}, {"text": "red red red"}])
    short, long = (
        len(
            project._gpuready(
                "inspect", "--config", "run.yaml", "--quick", "--json", "--row", n
            ).json["input_ids"]
        )
        for n in (1, 2)
    )
    detail = rehearse(project).check("data.batches")["detail"]
    assert f"2 examples: {short + long} tokens and {long - short} of padding" in detail


def test_the_run_sees_its_real_world_size(trl):
    project = trl(per_device_train_batch_size=1, num_train_epochs=1, bf16=True)
    result = rehearse(project, "--for-gpu", "4x H100")
    assert "as one of 4 processes" in result.check("run.rehearsal")["detail"]
    assert result.json["plan"]["steps"] == 10
    assert "bf16" in result.json["rehearsal"]["substituted"]


def test_a_layer_that_the_small_copy_lacks_is_no_fault(trl, warm_server):
    project = trl(lora_target_modules=["layers.4.mlp.up_proj"])
    project.project.edit("config.json", num_hidden_layers=6)
    warm_server.run(SAVE, project.project.model)
    result = rehearse(project)
    assert (result.code, "6-layer copy" in result.check("run.rehearsal")["detail"]) == (0, True)


@pytest.mark.parametrize("method", ["dpo", "kto", "reward", "grpo"])
def test_every_method_is_rehearsed(trl, method):
    project = trl(datasets=[{"path": "json", "data_files": "pairs.jsonl"}])
    project.write_pairs()
    project.set(
        **{
            "reward": {"lora_task_type": "SEQ_CLS"},
            "grpo": {
                "reward_funcs": ["think_format_reward"],
                "num_generations": 2,
                "max_length": ABSENT,
            },
        }.get(method, {})
    )
    result = rehearse(project, "--method", method)
    assert (result.code, result.check("run.result")["status"]) == (0, "pass"), result.json[
        "summary"
    ]


@pytest.mark.slow
@pytest.mark.skipif(not can_confine(), reason="this kernel refuses no write")
def test_a_refused_write_is_unproven(config, torch_python, tmp_path):
    project = config(
        "trl", reward_funcs=["rewards.logged"], num_generations=2, max_length=ABSENT,
        datasets=[{"path": "json", "data_files": "pairs.jsonl"}],
    )  # fmt: skip
    project.python, log = torch_python, tmp_path / "rewards.log"
    write_lines(project.root / "pairs.jsonl", [{"prompt": f"Say {n}"} for n in range(4)])
    (project.root / "rewards.py").write_text(f"def logged(**_):\n    open({str(log)!r}, 'w')\n")
    result = rehearse(project, "--method", "grpo")
    assert (result.code, log.exists()) == (3, False)
    assert "rewards.py:2" in result.check("run.rehearsal")["detail"]


def test_a_pass_is_remembered_until_a_file_that_it_read_changes(trl, monkeypatch):
    project = trl()
    assert rehearse(project).code == 0
    monkeypatch.setattr(Sandbox, "run", lambda *_, **__: 1 / 0)
    assert rehearse(project).code == 0
    project.project.put(1, chat(999))
    assert "ZeroDivisionError" in rehearse(project).json["summary"]


def test_nothing_slow_starts_after_a_quick_failure(trl, monkeypatch):
    project = trl(lora_target_modules=["q_porj"])
    monkeypatch.setattr("gpuready.workers.client.call", lambda *_, **__: 1 / 0)
    result = rehearse(project, only="")
    assert result.raised == {"model.unknown-target": "fail"}
    assert result.check("torch.import")["blocked_by"] == "model.unknown-target"
