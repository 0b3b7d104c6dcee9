"""Errors that the real run may not have. They leave it unproven, and never fail it."""

from __future__ import annotations

import re
from pathlib import Path

from gpuready.checks.pins import Pins
from gpuready.observe.observation import Observation
from gpuready.workers.messages.observer import Failure

# A name or an argument that this release of a library does not have.
REMOVED = re.compile(
    r"unexpected keyword|cannot import name|not used by the HfArg"
    r"|module '?(transformers|trl|peft|datasets)\S* has no attribute"
)
_BY_WORDING = {
    "the small copy of the model": r"size mismatch|shapes cannot be multiplied|must match the size"
    r"|normalized_shape|is invalid for input of size|view size is not compatible",
    "the rehearsal's containment": r"Permission denied|Read-only file system|cross-device link"
    r"|Operation not permitted|Connect(ion)?Error|couldn't (connect|reach)|OfflineMode|ProxyError",
}
_NEEDS_A_GPU = re.compile(
    r"cuda|gpu|nvml|triton|nccl|flash.?att|deepspeed|vllm|bitsandbytes|\bmps\b|PackageNotFound"
    r"|same dtype|scalar type|BFloat16|hf_device_map|\bHalf\b",
    re.IGNORECASE,
)
_IS_ABSENT = re.compile(
    r"FileNotFound|No such file|(Unable to|Can't) find|Repo id must|local folder"
)
_OF_CODE = ("NameError", "UnboundLocalError", "SyntaxError", "AttributeError", "TypeError")
_LEAVE_FILES_OUT = {"the later batches of each epoch", "converting to GGUF"}


def excuse_for(failure: Failure, seen: Observation, pins: Pins, *, stands_in: bool) -> str | None:
    message, record = failure["message"], seen.record
    if failure["error"]["code"]:
        return None
    if failure["is_ours"] or "MagicMock" in message:
        return "a limit of the rehearsal"
    if REMOVED.search(message):
        has_others = pins.are_installed_by_it or "unsloth" in record["imports"]
        return "other versions than the run will have" if has_others else None
    if failure["error"]["missing_module"] and record["installs"]:
        return "a package that the run may install itself"
    if seen.refused and not message.startswith(_OF_CODE):
        return f"a download that it does without ({seen.refused[0]})"
    if failure["may_be_chance"]:
        return "the small copy's random numbers and text"
    if stands_in and not message.startswith("NameError") and (lack := _lacking_here(failure, seen)):
        return lack
    if _IS_ABSENT.search(message) and _LEAVE_FILES_OUT.intersection(record["substituted"]):
        return "a file that only the real run makes"
    return next((cause for cause, words in _BY_WORDING.items() if re.search(words, message)), None)


def _lacking_here(failure: Failure, seen: Observation) -> str | None:
    message, source, line = failure["message"], failure["source"], failure["line"]
    if failure["error"]["missing_module"] or message.startswith("ImportError"):
        return "a package that is not installed here"
    is_own = line is not None and failure["place"].startswith(line[0])
    words = re.sub(r"\S*/\S*", "", message)  # a path may hold any word
    asks_for_device = is_own and re.search(r"cuda|\.device\b", source) and "Attribute" not in words
    if asks_for_device or _NEEDS_A_GPU.search(words if is_own else f"{words} {failure['place']}"):
        return "want of the GPU machine"
    if "quantization" in seen.record["substituted"] and re.search("[Tt]arget|quant", message):
        return "want of bitsandbytes"
    if line is None:
        return None
    if message.startswith("KeyError") and "environ" in source:
        return "a variable that the GPU machine may have"
    if re.search(r"[Gg]ated|\b40[13]\b", message):
        return "a right that the GPU machine's token may have"
    paths = map(Path, re.findall(r"""[ '"](/[^\s'"]+)""", message))
    is_outside = any(not path.is_relative_to(Path.cwd()) for path in paths)
    if _IS_ABSENT.search(message) and (is_outside or re.search(r"\b[A-Z]:[\\/]", message)):
        return "a file that the GPU machine may have"
    return None
