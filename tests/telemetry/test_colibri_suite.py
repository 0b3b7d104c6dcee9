"""What colibri's own suite asserts of an engine, on a model with the shapes of its fixture."""

import json

import pytest

from gpuready import telemetry
from gpuready.engine.tiny import write_tiny
from gpuready.regression.suite import SUITE
from gpuready.telemetry import disk_wait_share, run_engine, tf_agreement

GLM = SUITE["glm_moe_dsa"].config | {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 5,
    "first_k_dense_replace": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "v_head_dim": 32,
    "routed_scaling_factor": 2.5,
}
IDS = list(range(7, 231, 7))
ON_THE_DEVICE = {"COLI_CUDA": "1", "COLI_GPU": "0", "CUDA_DENSE": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colibri")
    reference = {"prompt_ids": IDS[:12], "full_ids": IDS, "tf_pred": IDS}
    (folder / "ref_glm.json").write_text(json.dumps(reference))
    write_tiny(folder / "glm_tiny", GLM)
    return folder


@pytest.fixture
def run(folder, emulated, monkeypatch):
    """The emulated build stands in for one with CUDA. Like that, it has the CPU back end too."""
    monkeypatch.chdir(folder)

    def once(options=None, **overlay):
        fields, _ = run_engine(overlay, engine=emulated.path, snap="glm_tiny", **(options or {}))
        assert fields["returncode"] == 0, fields["stderr"]
        return fields

    return once


def test_a_replay_reports_its_speed_profile_and_hits(run):
    assert run(REPLAY="1")["parsed"] >= {"tok_s", "profile", "hit_pct"}


def test_it_beats_the_floor(run):
    assert any(run(REPLAY="1")["tok_s"] >= telemetry.TINY_TOK_S_FLOOR for _ in range(5))


def test_no_phase_is_missing_or_negative(run):
    profile = run(REPLAY="1")["profile"]
    assert profile.keys() == {"disk", "expert_matmul", "attention", "lm_head", "other"}
    assert min(profile.values()) >= 0


def test_by_default_every_expert_is_resident_and_the_disk_is_idle(run):
    assert run(REPLAY="1", PROF="1")["hit_pct"] == 100
    shares = (disk_wait_share(run(REPLAY="1", PROF="1")) for _ in range(5))
    assert any(share < telemetry.MAX_DISK_WAIT_SHARE for share in shares)


def test_a_cap_that_is_given_is_exact_and_its_hit_rate_repeats(run):
    given, unraised = run({"cap": 4}, REPLAY="1"), run(REPLAY="1", CAP_RAISE="0")
    assert given["hit_pct"] == unraised["hit_pct"] < 100


def test_the_device_starts_only_when_asked(run):
    assert run(REPLAY="1", **ON_THE_DEVICE)["cuda"]["enabled"]
    assert not run(REPLAY="1")["cuda"]["enabled"]


def test_the_dense_tensors_and_experts_are_on_the_device(run):
    cuda = run(REPLAY="1", **ON_THE_DEVICE)["cuda"]
    assert cuda["resident_tensors"] > 0
    assert (cuda["expert_count"], cuda["calls_served"]) == (2 * 8, 2 * 2 * 20)


def test_teacher_forcing_agrees_between_the_cpu_and_the_device(run):
    cpu, device = run(TF="1"), run(TF="1", **ON_THE_DEVICE)
    assert "tf_mismatches" in cpu["parsed"] & device["parsed"]
    assert len(set(cpu["tf_mismatches"].values())) > 10  # so that agreeing means something
    assert tf_agreement(cpu, device, IDS)[0] >= 0.9 > telemetry.MIN_CPU_CUDA_AGREEMENT
