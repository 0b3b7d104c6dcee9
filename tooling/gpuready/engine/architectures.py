"""A transformers config and its tensor names, in GGUF's terms. All else is refused by name."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gguf
from gguf import MODEL_TENSOR

from gpuready.engine import features
from gpuready.engine.config import Config
from gpuready.engine.errors import Unsupported as Unsupported
from gpuready.engine.families import FAMILIES
from gpuready.model.errors import Damaged

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"

# Settings that change the arithmetic, and the one value that the engine implements.
_FIXED = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "auto_map": None,
}
_ROTATED = (MODEL_TENSOR.ATTN_Q, MODEL_TENSOR.ATTN_K)
_MAY_HAVE_BIAS = (*_ROTATED, MODEL_TENSOR.ATTN_V, MODEL_TENSOR.ATTN_OUT)
_NAME = re.compile(
    r"(model\.layers\.(?P<layer>\d{1,9})\.)?(?P<module>.+?)(\.(?P<kind>weight|bias))?"
)


@dataclass(frozen=True)
class Part:
    """One GGUF tensor, and how it is cut from a tensor of the checkpoint."""

    name: str
    role: MODEL_TENSOR
    source: str
    half: int | None = None  # of each expert's rows, where gate and up are fused
    interleave_heads: bool = False


class Architecture:
    def __init__(self, stated: Mapping[str, Any]):
        if (kind := str(stated.get("model_type"))) not in FAMILIES:
            raise Unsupported(f"the architecture {kind!r}, only {', '.join(FAMILIES)}")
        self.family = family = FAMILIES[kind]
        self.name = gguf.MODEL_ARCH_NAMES[family.arch]
        self.config = config = Config(stated, family.defaults)
        for key, expected in _FIXED.items():
            if (found := config.get(key)) not in (None, expected):
                raise Unsupported(f"the setting {key} = {str(found)[:60]}")
        if "sliding_attention" in (config.get("layer_types") or ()):
            raise Unsupported("the setting layer_types = sliding_attention")
        used = [features.transformer, family.attention, *family.extras]
        if config.rope_type in family.rope_scalings:
            used.append(family.rope_scalings[config.rope_type])
        elif config.rope_type != "default":
            raise Unsupported(f"the RoPE scaling {config.rope_type!r}")
        self.settings = {key: value for read in used for key, value in read(config).items()}
        self.tied = bool(config.get("tie_word_embeddings"))
        self.vocab = config.whole("vocab_size")

    def count(self, setting: str) -> int:
        """A whole-number setting, or 0 if this model has none."""
        value = self.settings.get(setting)
        return value if isinstance(value, int) else 0

    def parts(self, names: Mapping[str, object]) -> Iterator[Part]:
        """The GGUF tensors for a checkpoint with these tensor names."""
        if not names:
            raise Unsupported("pickled weights", "save the model again, as safetensors")
        if not self.tied and HEAD not in names:
            raise Damaged(f"the weights lack {HEAD}, and tie_word_embeddings is not set")
        for source in names:
            if source.endswith(".rotary_emb.inv_freq") or (self.tied and source == HEAD):
                continue
            match = _NAME.fullmatch(source)
            roles = self._roles(match["module"], bool(match["layer"])) if match else ()
            if (
                not match
                or not roles
                or (match["kind"] == "bias" and roles[0] not in _MAY_HAVE_BIAS)
            ):
                raise Unsupported(f"the tensor {source}")
            for half, role in enumerate(roles):
                name = gguf.TENSOR_NAMES[role].format(bid=match["layer"])
                yield Part(
                    f"{name}.{match['kind'] or 'weight'}",
                    role,
                    source,
                    half if len(roles) > 1 else None,
                    self.family.interleaved_heads and role in _ROTATED,
                )

    def _roles(self, module: str, in_layer: bool) -> tuple[MODEL_TENSOR, ...]:
        if in_layer and module in self.family.tensors:
            return self.family.tensors[module]
        role = self._first_layer.get_type(f"model.layers.0.{module}" if in_layer else module)
        return () if role is None else (role,)

    @cached_property
    def _first_layer(self) -> gguf.TensorNameMap:
        return gguf.get_tensor_name_map(self.family.arch, 1)
