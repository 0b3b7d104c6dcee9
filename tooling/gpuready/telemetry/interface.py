"""Runs as plain dictionaries, in the form that colibri's own regression tests expect."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gpuready.engine import events
from gpuready.engine.record import Run
from gpuready.telemetry import colibri

Fields = dict[str, Any]

_ALWAYS_PRESENT = (
    "tok_s", "hit_pct", "profile", "profile_sum", "time_shares", "verdict", "loads_per_tok",
    "tf_match",
)  # fmt: skip
_CUDA = (
    "expert_count", "expert_gb", "calls_served", "resident_tensors", "resident_gb", "groups",
    "groups_timing",
)  # fmt: skip
_SHARES = {
    "disk": "io",
    "expert_matmul": "matmul",
    "attention": "attention",
    "lm_head": "head",
    "other": "other",
}


def parse_run(stdout: str, stderr: str = "") -> Fields:
    """The output of colibri or of our engine. `parsed` is the set of names that were found."""
    if events.recognises(stdout):
        found, cuda = _from_native(events.parse(stdout))
    else:
        found, cuda = _from_colibri(stdout, stderr)
    found = {name: value for name, value in found.items() if value not in (None, {})}
    fields: Fields = {**dict.fromkeys(_ALWAYS_PRESENT), **found, "stderr": stderr}
    fields["parsed"] = set(found) | ({"cuda"} if cuda else set())
    fields["cuda"] = {"enabled": bool(cuda), **{key: cuda.get(key) for key in _CUDA}}
    if "profile" in found:
        fields["profile_sum"] = round(sum(found["profile"].values()), 9)
    if "config" in found:
        fields["config_str"] = fields.pop("config")
    if "tf_match" in found:
        fields["tf_mismatches"] = colibri.parse(stdout, stderr).mismatches
        fields["parsed"].add("tf_mismatches")
    return fields


def disk_wait_share(run: Mapping[str, Any]) -> float | None:
    if run.get("time_shares"):
        return float(run["time_shares"]["io"])
    if run.get("profile") and (total := sum(run["profile"].values())) > 0:
        return float(run["profile"]["disk"] / total)
    return None


def tf_agreement(
    a: Mapping[str, Any], b: Mapping[str, Any], oracle: Sequence[int]
) -> tuple[float, list[int]]:
    """The share of positions where two teacher-forced runs agree, and those where they differ.

    A run that gave too few predictions, or left some mismatches unlisted, agrees nowhere.
    """
    first, second = _predictions(a, oracle), _predictions(b, oracle)
    differing = [i for i in range(len(oracle)) if not first or not second or first[i] != second[i]]
    return (1 - len(differing) / len(oracle) if oracle else 0.0), differing


def _predictions(run: Mapping[str, Any], oracle: Sequence[int]) -> list[int] | None:
    wrong = run.get("tf_mismatches")
    right, total = run.get("tf_match") or (None, None)
    if wrong is None or (
        total is not None and (total < len(oracle) or total - right != len(wrong))
    ):
        return None
    return [wrong.get(position, token) for position, token in enumerate(oracle)]


def _whole(fields: Fields, *keys: str) -> Fields:
    return {key: int(value) if key in keys else value for key, value in fields.items()}


def _from_colibri(stdout: str, stderr: str) -> tuple[Fields, Fields]:
    log = colibri.Log(stdout, stderr)
    found = {
        **{name: log.last(name) for name in ("profile", "attn_breakdown", "latency", "expert_io")},
        "tok_s": log.decode.get("tok_s"),
        "hit_pct": log.decode.get("hit"),
        "time_shares": {name: share / 100 for name, share in log.last("time_shares").items()},
        "verdict": log.text("verdict"),
        "loads_per_tok": (log.last("expert_io") or log.last("loads")).get("loads_per_tok"),
        "machine": _whole(log.last("machine"), "cores"),
        "config": log.text("config"),
        "load": _whole(log.last("load"), "layers", "experts", "draft"),
        "tf_match": colibri.parse(stdout, stderr).matches,
    }
    cuda = {**log.last("device"), **log.last("resident"), **log.last("tier")}
    return found, _whole(cuda, "resident_tensors", "expert_count", "calls_served")


def _from_native(run: Run) -> tuple[Fields, Fields]:
    if not (stage := run.stage) or run.problems or not stage.tokens:
        return {}, {}
    seconds = stage.profile.get
    profile = {
        "disk": seconds("disk_wait", 0),
        "expert_matmul": seconds("expert_matmul", 0),
        # colibri counts the projections as attention, and has no other dense matrices.
        "attention": seconds("attention", 0) + seconds("dense_matmul", 0),
        "lm_head": seconds("head", 0),
        "other": seconds("other", 0),
    }
    shares = {_SHARES[name]: time / (sum(profile.values()) or 1) for name, time in profile.items()}
    largest = max(shares, key=lambda name: shares[name])
    uses = (stage.expert_hits or 0) + (stage.expert_misses or 0)
    latency = {f"{name}_ms": ms for name, ms in stage.latency_ms.items()}
    found = {
        "tok_s": stage.tok_s if run.decodes else None,
        "hit_pct": None if stage.hit_rate is None else 100 * stage.hit_rate,
        "profile": profile,
        "time_shares": shares,
        "verdict": f"{largest}-bound" if shares[largest] > 0.5 else "balanced",
        "loads_per_tok": uses / stage.tokens,
        "latency": latency and {"forwards": float(stage.tokens), **latency},
        "load": {
            "load_s": run.load_seconds,
            "resident_dense_mb": (run.dense_bytes or 0) / 1e6,
            "layers": run.layers,
            "experts": run.experts,
        },
    }
    cuda = {
        "resident_tensors": run.resident_tensors,
        "resident_gb": (run.resident_bytes or 0) / 1e9,
        "expert_count": (run.expert_slots or 0) * (run.routed_layers or run.layers or 0),
        "expert_gb": (run.expert_cache_bytes or 0) / 1e9,
        "calls_served": uses,
    }
    return found, cuda if run.device else {}
