"""What a signature is made of."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from gpuready.findings.signatures.frames import Frame

UNKNOWN = "run.unknown"
# For `unless`: whatever else went wrong, on any rank.
ANYTHING = ("",)
# For `unless`: why CUDA could not start. torch says that in a warning, and goes on without it.
NO_CUDA = ("driver.", "gpu.", "torch.driver-too-old", "torch.cpu-build", "torch.arch")

# How a remedy names a setting when there is no plan to give the user's own key.
_SETTINGS = {
    "attention": "the attention implementation",
    "base_model": "the model's name",
    "learning_rate": "the learning rate",
    "lora_dropout": "the LoRA dropout",
    "lora_targets": "the LoRA targets",
    "max_seq_length": "the maximum length",
    "output_dir": "the output folder",
    "resume": "resume from the last checkpoint",
    "trust_remote_code": "trust_remote_code",
}


class Signature(NamedTuple):
    code: str
    meaning: str
    # RE2's, blind to case, and with no `.*`: each would double the states of their one automaton.
    patterns: tuple[str, ...]
    remedy: str | None = None  # None where it depends on more than the message
    # An error counts as the message of an exception, and elsewhere only as a clue to a vague one.
    # A fatal line ends a run wherever it stands. A symptom is the cause only if nothing else is.
    role: Literal["error", "fatal", "symptom"] = "error"
    # It is vague if it has these: the beginnings of codes that explain it better, if they appear.
    unless: tuple[str, ...] = ()
    within: str | None = None  # a pattern for the traceback's frames, each as "FILE in FUNCTION"
    # It knows only the exception's class, so any other that matches says more.
    broad: bool = False
    # Fits it to the names in the message and to its frames, or gives None if they rule it out.
    read: Callable[[Signature, str, Sequence[Frame]], Signature | None] | None = None

    def fix(self, keys: Mapping[str, str] | None = None) -> str | None:
        """`keys` is a plan's."""
        names = {**_SETTINGS, **(keys or {})}
        return self.remedy and re.sub(r"\{(\w+)\}", lambda m: names.get(m[1], m[0]), self.remedy)
