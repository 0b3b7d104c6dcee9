"""Rows that would teach the wrong thing if their text alone were trained."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from gpuready.data.record import BadRow

MEDIA_FIELDS = {
    f"{kind}{ending}": kind
    for kind in ("image", "audio", "video")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files")
}
_PAIRS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),  # OpenAI
    ("response", "rejected_response"),  # ms-swift
    ("messages", "rejected_response"),
    ("messages", "rejected_messages"),
    ("output", "rejected"),
    ("completion", "rejected"),
)
_LABELS = ("label", "kto_tag", "kto_label", "desirable", "is_desirable")
_BAD = ("false", "0", "0.0", "-1", "-1.0", "bad", "undesirable", "rejected")
_CHAT_FIELDS = frozenset((
    "prompt", "instruction", "question", "role", "conversations",
    "answer", "completion", "output", "response", "summary", "target", "label",
))  # fmt: skip
_TELLING = frozenset([*MEDIA_FIELDS, *_LABELS, *(rejected for _, rejected in _PAIRS)])


class PreferencePair(BadRow):
    pass


def has_chat_field(names: Collection[str]) -> bool:
    """Beside one of these, `text` is one side of an exchange or a copy of it, not a document."""
    return not _CHAT_FIELDS.isdisjoint(names)


def needs_media(kind: str, where: str) -> BadRow:
    return BadRow(
        f"the row needs its {kind} ({where}), and gpuready trains on text alone",
        fix="train it with axolotl, LLaMA-Factory or TRL, which take images and audio;"
        f" if the answers do not depend on the {kind}, remove it",
    )


def preference_pair(
    chosen: str, rejected: str, names: Collection[str], *, as_turns: bool
) -> PreferencePair:
    prompts = ("prompt", "question", "instruction", "query", "conversations", "messages", "input")
    prompt = next((name for name in prompts if name in names and name != chosen), None)
    columns = f"prompt={prompt},completion={chosen}" if prompt else f"text={chosen}"
    return PreferencePair(
        f"this is a preference pair (`{chosen}` and `{rejected}`), and gpuready trains only on"
        " examples to imitate",
        fix="train it with DPO or ORPO, in TRL, axolotl or LLaMA-Factory; to imitate the preferred"
        f" answers, prepare it with --columns {f'messages={chosen}' if as_turns else columns}",
    )


def require_supported(fields: Mapping[str, Any], mapped: Collection[str] = ()) -> None:
    """`mapped` are the fields that the user has named as the text to train."""
    if _TELLING.isdisjoint(fields):
        return
    for chosen, rejected in _PAIRS:
        if _holds_text(fields.get(chosen)) and _holds_text(fields.get(rejected)) and not mapped:
            as_turns = isinstance(fields[chosen], list) and len(fields[chosen]) > 1
            raise preference_pair(chosen, rejected, fields, as_turns=as_turns)
    for name in _LABELS:
        if name not in mapped and str(fields.get(name)).strip().lower() in _BAD:
            raise BadRow(
                f"the answer is labelled as a bad one (`{name}` is {fields[name]})",
                fix="train it with KTO, in TRL, axolotl or LLaMA-Factory, or leave out the bad"
                f" rows; if `{name}` means something else, rename it",
            )
    for name, kind in MEDIA_FIELDS.items():
        if name not in mapped and fields.get(name) not in (None, "", [], {}, "[]", False):
            raise needs_media(kind, f"`{name}`")


def _holds_text(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() not in ("", "true", "false", "0", "1")
    return isinstance(value, list | dict) and bool(value)
