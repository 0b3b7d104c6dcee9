"""The JSON lines of our own engine."""

from __future__ import annotations

import contextlib
from typing import Any

import msgspec

from gpuready.engine.record import Count, Run, Stage

NAME = "gpuready"
SCHEMA = 1
REPORT_ERRORS = {"GPUREADY_ERROR_EVENTS": "1"}  # the environment that asks for `error` events


class Error(msgspec.Struct, frozen=True):
    kind: str  # bad-input, no-backend or device-full
    cause: str
    remedy: str | None = None


def recognises(stdout: str, stderr: str = "") -> bool:
    return '{"schema":' in stdout and '"event":' in stdout


def token_in(line: str) -> int | None:
    with contextlib.suppress(ValueError):
        event = _decode(line)
        if event["event"] == "token":
            return msgspec.convert(event.get("id"), int)
    return None


def error_in(stdout: str) -> Error | None:
    for line in stdout.split("\n"):
        with contextlib.suppress(ValueError):
            if (event := _decode(line))["event"] == "error":
                return msgspec.convert(event, Error)
    return None


def parse(stdout: str, stderr: str = "") -> Run:
    start: Run | None = None
    end: dict[str, Any] = {}
    stages: dict[str, list[Stage]] = {"prefill": [], "decode": []}
    tokens, problems = [], []
    for number, line in enumerate(stdout.split("\n"), 1):
        if not line.strip():
            continue
        try:
            event = _decode(line)
            if event["event"] == "start":
                # A log may hold several runs, and the last one needs an end of its own.
                start, end = msgspec.convert({**event, "engine": NAME}, Run), {}
            elif event["event"] == "token":
                tokens.append(msgspec.convert(event.get("id"), int))
            elif event["event"] in stages:
                stages[event["event"]].append(msgspec.convert(event, Stage))
            elif event["event"] == "end":
                end = {
                    "stop_reason": msgspec.convert(event.get("reason"), str),
                    "peak_memory_bytes": msgspec.convert(event.get("peak_memory_bytes"), Count),
                }
        except ValueError as error:
            problems.append(f"line {number} is garbled: {error}")
    problems += [] if start else ["there is no start event"]
    problems += [] if end else ["the output is cut off before the end event"]
    return msgspec.structs.replace(
        start or Run(engine=NAME),
        prefills=tuple(stages["prefill"]),
        decodes=tuple(stages["decode"]),
        tokens=tuple(tokens),
        problems=tuple(problems),
        **end,
    )


def _decode(line: str) -> dict[str, Any]:
    event = msgspec.json.decode(line, type=dict[str, Any])
    if event.get("schema") != SCHEMA:
        raise ValueError(f"its schema is {event.get('schema')!r}, and we read {SCHEMA}")
    if not isinstance(event.get("event"), str):
        raise ValueError("it names no event")
    return event
