"""The text that the colibri engine prints."""

from __future__ import annotations

import re
from typing import Any

from gpuready.engine.record import Run, Stage

NAME = "colibri"

_TIMER_STEP = 0.001  # it prints three decimals
_BANNER = "== GLM C engine"
_ACTIVITIES = {"disk": "disk_wait", "lm_head": "head"}  # where our names differ

# In these patterns, {name} is a number.
_LINES = {
    "replay": r"REPLAY decode: {tokens} tokens in {_}s \| {tok_s} tok/s(?: \| expert hit {hit}%)?",
    "prompt": r"prefill {prefill} tokens in {prefill_s}s \| decode {tokens} tokens in {_}s "
    r"\({tok_s} tok/s\) \| expert hit rate {hit}%",
    "selftest": r"Matching tokens: {_}/{tokens}\n(?:.*\n)?"
    r"Expert cache hit rate: {hit}%.* {tok_s} tok/s",
    "teacher": r"C vs oracle: {right}/{total} positions \| {rate} pos/s",
    # Only `wait` is elapsed time: `service` overlaps it. Older builds print one figure.
    "profile": r"PROFILE: expert-disk (?:{_}s service / )?{disk}s(?: wait)? \| expert-matmul "
    r"{expert_matmul}s \| attention {attention}s[^|\n]*\| lm_head {lm_head}s \| other {other}s",
    "time_shares": r"time shares: expert-I/O {io}% \| expert-matmul {matmul}% \| attention "
    r"{attention}% \| lm_head {head}% \| other {other}%",
    "attn_breakdown": r"ATTENTION: projection/RoPE {proj_rope}s \| score-softmax-value "
    r"{score_sm_value}s \| output projection {out_proj}s",
    "latency": r"decode forwards: {forwards} \| latency p50 {p50_ms} ms \| p90 {p90_ms} ms \| p99 "
    r"{p99_ms} ms \| max {max_ms} ms",
    "expert_io": r"expert I/O: {gb_fetched} GB fetched \({mb_per_tok} MB/token, {gb_per_s} GB/s.*"
    r"\| {loads_per_tok} loads/token \| {read_service_s}s read service / {felt_wait_s}s felt wait",
    "counts": r"\({pinned} pin \+ {lru} lru / {misses} (?:load|miss)\)",
    "loads": r"experts loaded/token: {loads_per_tok}",
    "load": r"loaded in {load_s}s \| resident dense: {resident_dense_mb} MB \| layers={layers} "
    r"experts={experts} \| MTP (?P<mtp_status>\w+) \(draft={draft}\)",
    "machine": r"\[PROF\] machine: (?P<cpu>[^|\n]+) \| {cores} cores.*backend (?P<backend>.+)",
    "config": r"\[PROF\] config: (?P<text>.+)",
    "verdict": r"\[PROF\] verdict: (?P<text>\S+)",
    "kernels": r"idot: (?P<text>[\w-]+)",
    "device": r"\[CUDA\] device \d+: (?P<text>.+)",
    "resident": r"\[CUDA\] resident set: {resident_tensors} tensors, {resident_gb} GB",
    "tier": r"CUDA expert tier: {expert_count} resident experts \({expert_gb} GB\) \| "
    r"{calls_served} calls served",
    "mismatch": r"\[ORACLE\] mismatch pos={position} expected={_} got={got}",
    "tokens": r"(?:GLM C engine +|\[TOKENS\] \d+ generated): (?P<text>(?:\d{1,9}\b ?)+)",
}
_NUMBER = r"-?\d{1,15}(?:\.\d+)?"
_NUMERIC = {name: set(re.findall(r"\{([a-z]\w*)\}", line)) for name, line in _LINES.items()}
_PATTERNS = {
    name: re.compile(
        re.sub(r"\{([a-z]\w*)\}", lambda m: f"(?P<{m[1]}>{_NUMBER})", line.replace("{_}", _NUMBER))
    )
    for name, line in _LINES.items()
}


class Log:
    def __init__(self, stdout: str, stderr: str):
        self._text = f"{stdout}\n{stderr}"

    def every(self, line: str) -> list[dict[str, Any]]:
        return [
            {
                key: float(text) if text and key in _NUMERIC[line] else text
                for key, text in match.groupdict().items()
            }
            for match in _PATTERNS[line].finditer(self._text)
        ]

    def last(self, line: str) -> dict[str, Any]:
        """PROMPT mode prints the prefill's lines first, so the last are the decode's."""
        return (self.every(line) or [{}])[-1]

    def text(self, line: str) -> str | None:
        return self.last(line).get("text")

    @property
    def decode(self) -> dict[str, Any]:
        return self.last("replay") or self.last("prompt") or self.last("selftest")


def recognises(stdout: str, stderr: str = "") -> bool:
    marks = (_BANNER, "REPLAY decode:", "PROFILE: expert-disk", "(teacher-forcing)")
    return any(mark in stdout for mark in marks)


def parse(stdout: str, stderr: str = "") -> Run:
    log = Log(stdout, stderr)
    profiles = [
        {_ACTIVITIES.get(name, name): seconds for name, seconds in profile.items()}
        for profile in log.every("profile")
    ]
    teacher, load, resident = log.last("teacher"), log.last("load"), log.last("resident")
    prefills, decodes = _prefills(log, profiles), _decodes(log, profiles)
    problems = [] if prefills or decodes else ["there is no line with a result"]
    if stdout.count("PROFILE:") != len(profiles) or (not profiles and not problems):
        problems.append("a PROFILE line is missing or garbled")
    if stdout and not stdout.endswith("\n"):
        problems.append("the output is cut off within a line")
    return Run(
        engine=NAME,
        backend="cuda" if log.text("device") else "cpu",
        kernels=log.text("kernels"),
        layers=int(load["layers"]) if load else None,
        experts=int(load["experts"]) if load else None,
        load_seconds=load.get("load_s"),
        device=log.text("device"),
        resident_tensors=int(resident["resident_tensors"]) if resident else None,
        resident_bytes=int(resident["resident_gb"] * 1e9) if resident else None,
        prefills=prefills,
        decodes=decodes,
        tokens=tuple(map(int, (log.text("tokens") or "").split())),
        matches=(int(teacher["right"]), int(teacher["total"])) if teacher else None,
        mismatches={int(m["position"]): int(m["got"]) for m in log.every("mismatch")},
        problems=tuple(problems),
    )


def _stage(tokens: float, tok_s: float, profile: list[dict[str, float]], **more: Any) -> Stage:
    # The rate is printed with more digits than the time.
    return Stage(
        tokens=int(tokens),
        seconds=tokens / tok_s if tok_s else 0,
        tok_s=tok_s,
        profile=profile[0] if profile else {},
        timer_step=_TIMER_STEP,
        **more,
    )


def _prefills(log: Log, profiles: list[dict[str, float]]) -> tuple[Stage, ...]:
    if teacher := log.last("teacher"):
        return (_stage(teacher["total"], teacher["rate"], profiles[-1:]),)
    if (prompt := log.last("prompt")) and prompt["prefill_s"]:
        return (_stage(prompt["prefill"], prompt["prefill"] / prompt["prefill_s"], profiles[:-1]),)
    return ()


def _decodes(log: Log, profiles: list[dict[str, float]]) -> tuple[Stage, ...]:
    if not (decode := log.decode):
        return ()
    counts, latency = log.last("counts"), log.last("latency")
    stage = _stage(
        decode["tokens"],
        decode["tok_s"],
        profiles[-1:],
        latency_ms={key[:-3]: value for key, value in latency.items() if key.endswith("_ms")},
        expert_hits=int(counts["pinned"] + counts["lru"]) if counts else None,
        expert_misses=int(counts["misses"]) if counts else None,
        stated_hit_rate=None if decode["hit"] is None else decode["hit"] / 100,
    )
    return (stage,)
