"""What a log says of the run's own settings and versions, so that a remedy changes something."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

_IS = r"""['"]?(?: ?[:=] ?| [.]+ |', '| {1,9})['"]?"""
_NUMBER, _SWITCH = r"\d{1,9}\b", r"(?:true|false)\b"
_KEYS = {
    "batch": (
        "per_device_train_batch_size|train_micro_batch_size_per_gpu|micro_batch_size"
        "|batch size per device",
        _NUMBER,
    ),
    "accumulation": ("gradient[_ ]accumulation[_ ]steps", _NUMBER),
    "length": ("max_seq_length|model_max_length|cutoff_len|sequence_len|max_seq_len", _NUMBER),
    "checkpointing": ("gradient_checkpointing|enable_gradient_checkpointing", _SWITCH),
    "four_bits": ("load_in_4bit", _SWITCH),
    "fp16": ("fp16", _SWITCH),
    "bf16": ("bf16", _SWITCH),
    "expandable": ("expandable_segments", r"true\b(?: to avoid)?"),
}
# Lines and frames that appear only when a setting is on.
_SHOWN = {
    "checkpointing": "incompatible with gradient checkpointing|gradient checkpointing enabled"
    r"|torch.utils.checkpoint\.py|smartly offload gradients",
    "four_bits": "Quantizing model to 4 bit|bnb-4bit|matmul_4bit|dequantize_4bit",
    "adapter": r"trainable params: |Fine-tuning method: LoRA|peft.peft_model\.py",
}
_VERSION = (
    r"""(transformers|torch|trl|peft)(?:_version"?: "?|: |==| version:? )(\d\.\d(?:[\w+]|\.\w)*)"""
)

PATTERNS = (
    *(f"(?:{keys}){_IS}{value}" for keys, value in _KEYS.values()),
    *_SHOWN.values(),
    _VERSION,
)
_READERS = {
    name: re.compile(rf"(?<![a-z_])({keys}){_IS}({value})", re.I)
    for name, (keys, value) in _KEYS.items()
}


class Stated(NamedTuple):
    key: str  # as the log spells it
    value: int


@dataclass
class Settings:
    stated: dict[str, Stated] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)

    def read(self, text: str) -> None:
        for name, reader in _READERS.items():
            # torch's own advice names expandable_segments too.
            if (found := reader.search(text)) and not found[2].endswith("avoid"):
                value = int(found[2]) if found[2].isdigit() else found[2].lower() == "true"
                if " " not in found[1] or name not in self.stated:
                    self.stated[name] = Stated(found[1], value)
        for name, pattern in _SHOWN.items():
            if re.search(pattern, text, re.I):
                self.stated[name] = Stated(name, True)
        if "pip install" not in text:
            self.versions |= {n.lower(): v for n, v in re.findall(_VERSION, text, re.I)}

    def value(self, name: str) -> int | None:
        return found.value if (found := self.stated.get(name)) else None

    @classmethod
    def of_all(cls, parts: Iterable[Settings]) -> Settings:
        whole = cls()
        for part in parts:
            whole.stated |= part.stated
            whole.versions |= part.versions
        return whole
