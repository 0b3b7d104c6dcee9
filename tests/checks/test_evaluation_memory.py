"""A script's plan: the predictions that its metrics keep, and remedies in its own words."""

from dataclasses import replace

import pytest

from gpuready.catalog.cards import find_card
from gpuready.checks import memory
from gpuready.facts import Facts, Options
from gpuready.findings import Place
from gpuready.plan.cluster import Cluster
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import Evaluation, Setting
from gpuready.project import Project

VOCABULARY, LINE = 49152, (Place("train.py", 23),)
KEEPING = Evaluation(
    batch_size=Setting(2, "per_device_eval_batch_size"),
    rows=600,
    length=256,
    keeps_logits=Setting(True, "compute_metrics", LINE),
)


@pytest.fixture
def judge(small_project, warm_workers):
    small_project.edit("config.json", vocab_size=VOCABULARY)
    options = Options(device="cpu", for_gpu=find_card("RTX 4090"), python=str(warm_workers))

    def run(**changes):
        facts = Facts(Project.find(), options)
        edits = replace(facts.plan.edits, sharding=None)
        script = replace(
            facts.plan.without_checkpointing(), is_lean=False, chunked_loss=False, edits=edits
        )
        plan = replace(script, **changes)
        return memory.fits.judge(plan, facts.trainer, facts.host, facts.sizing, ())

    return run


def test_every_logit_is_kept_and_copied(judge):
    finding = judge(evaluation=KEEPING)
    assert (finding.status, finding.figures["peak_at"]) == ("fail", "evaluation")
    assert finding.figures["memory"]["predictions"] == 2 * 600 * 256 * VOCABULARY * 4
    assert finding.fix.startswith("set preprocess_logits_for_metrics=")
    assert finding.where == LINE


@pytest.mark.parametrize(
    "change",
    [{"kept_bytes_a_token": 8}, {"keeps_logits": None}, {"accumulation_steps": Setting(4, "")}],
)
def test_each_way_to_keep_less_fits(judge, change):
    assert judge(evaluation=replace(KEEPING, **change)).status == "pass"


@pytest.mark.parametrize(("prefix", "between"), [("", ": "), ("--", " ")])
def test_a_smaller_batch_is_spelt_as_a_key_or_as_a_flag(judge, prefix, between):
    finding = judge(
        batch_size=Setting(32, f"{prefix}batch", LINE),
        gradient_accumulation_steps=Setting(1, f"{prefix}steps"),
        max_seq_length=Setting(4096, "max_length"),
        fills_rows=True,
        evaluation=None,
    )
    assert finding.fix.startswith(f"set {prefix}batch{between}4 and {prefix}steps{between}8, which")
    assert (finding.status, finding.where) == ("fail", LINE)


def test_layers_that_are_spread_over_cards_share_their_weights(judge, small_project):
    small_project.edit(
        "config.json", num_hidden_layers=32, hidden_size=4096, intermediate_size=2**15
    )
    two = Hardware((find_card("RTX 4090"),) * 2, cluster=Cluster(1, 1))
    assert judge(hardware=two).status == "fail"
    assert judge(hardware=two, splits_layers=True).status == "pass"


@pytest.mark.parametrize(("family", "is_offered"), [("llama", True), ("olmo", False)])
def test_liger_is_offered_only_for_a_model_that_it_knows(judge, small_project, family, is_offered):
    small_project.edit("config.json", model_type=family)
    edits = replace(
        Facts(Project.find(), Options(device="cpu")).plan.edits, fused_loss="use_liger_kernel=True"
    )
    rows = {"max_seq_length": Setting(4096, "max_length"), "fills_rows": True, "evaluation": None}
    finding = judge(batch_size=Setting(32, "batch"), edits=edits, **rows)
    assert (finding.status, "liger" in finding.fix) == ("fail", is_offered)
