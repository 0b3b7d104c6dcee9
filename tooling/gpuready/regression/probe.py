"""A small mixture of experts whose routing and greedy tokens are known without running it.

The first columns of the residual hold the token's class, one-hot, and no layer writes to them. The
routers read only those columns, and the head mostly those.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType as Value
from numpy.typing import NDArray

from gpuready.engine.runner import Engine

ARCHITECTURE = "granitemoe"
VOCAB, DIM, HIDDEN, CONTEXT, WINDOW = 101, 32, 16, 8400, 8
LAYERS, ROUTED_LAYERS, EXPERTS, WAYS = 3, (0, 2), 12, 3
# Greedy decoding goes round these, which are one of each class and include both ends.
CYCLE = (0, 17, 34, 51, 100, 5, 22, 39, 56, 73, 90, 11, 28, 45, 62, 79)
END = CYCLE[9]
_CLASSES = len(CYCLE)

Settings = Mapping[str, tuple[Any, Value] | None]  # None leaves one out
_WHOLE = {
    "block_count": LAYERS,
    "embedding_length": DIM,
    "context_length": CONTEXT,
    "attention.head_count": 2,
    "attention.head_count_kv": 2,
    "attention.key_length": DIM // 2,
    "attention.sliding_window": WINDOW,
    "expert_count": EXPERTS,
    "expert_used_count": WAYS,
}
_REAL = {"attention.layer_norm_rms_epsilon": 2**-16, "rope.freq_base": 1e4, "logit_scale": 1}
_SETTINGS: Settings = {name: (value, Value.UINT32) for name, value in _WHOLE.items()} | {
    name: (value, Value.FLOAT32) for name, value in _REAL.items()
}


def length_for(engine: Engine) -> int:
    """Of a long run. The emulator takes milliseconds for a token."""
    return 150 if engine.backend == "emulated" else CONTEXT - 100


def _ranks(layer: int) -> NDArray[np.intp]:
    """[expert][class]: 0 for a class's last choice."""
    return np.random.RandomState(layer).rand(EXPERTS, _CLASSES).argsort(axis=0)


def routing(layer: int, batches: Sequence[Sequence[int]]) -> list[list[int]]:
    """The experts that each batch of tokens needs in that layer, in order."""
    chosen = _ranks(layer) >= EXPERTS - WAYS
    needs = (chosen[:, np.remainder(batch, _CLASSES)].any(axis=1) for batch in batches)
    return [np.flatnonzero(needed).tolist() for needed in needs]


def expert_bytes(hidden: int = HIDDEN) -> int:
    return 3 * DIM * hidden * 4


def weights(hidden: int = HIDDEN) -> dict[str, NDArray[Any]]:
    random = np.random.RandomState(0)
    free = np.arange(DIM) >= _CLASSES

    def matrix(*shape: int) -> NDArray[Any]:
        return random.normal(0, shape[-1] ** -0.5, shape)

    odds = random.standard_normal((VOCAB, _CLASSES)) / 2
    odds[np.roll(CYCLE, -1), range(_CLASSES)] = odds.max(axis=0) + 0.4
    odds[:, ::3] -= 4  # so that some positions have no logit above zero
    classes = np.eye(_CLASSES)[np.arange(VOCAB) % _CLASSES]
    made = {
        "token_embd": 4 * np.hstack([classes, matrix(VOCAB, DIM - _CLASSES)]),
        "output": np.hstack([odds, matrix(VOCAB, DIM - _CLASSES) / 8]),
        "output_norm": np.ones(DIM),
    }
    for layer in range(LAYERS):
        parts = {f"attn_{name}": matrix(DIM, DIM) for name in "qkv"}
        parts |= {"attn_norm": np.ones(DIM), "ffn_norm": np.ones(DIM)}
        parts["attn_output"] = matrix(DIM, DIM) * free[:, None]
        stack, suffix = ((EXPERTS,), "_exps") if layer in ROUTED_LAYERS else ((), "")
        parts |= {f"ffn_{name}{suffix}": matrix(*stack, hidden, DIM) for name in ("gate", "up")}
        parts[f"ffn_down{suffix}"] = matrix(*stack, DIM, hidden) * free[:, None]
        if stack:
            parts["ffn_gate_inp"] = np.pad(_ranks(layer) / 10, [(0, 0), (0, DIM - _CLASSES)])
        made |= {f"blk.{layer}.{name}": part for name, part in parts.items()}
    return {f"{name}.weight": part.astype(np.float32) for name, part in made.items()}


def with_huge_logits() -> dict[str, NDArray[Any]]:
    """A head that gives the same probabilities, from logits whose exponentials overflow a float."""
    head = weights()["output.weight"]
    head[:, :_CLASSES] += 100
    return {"output.weight": head}


@contextlib.contextmanager
def written(
    settings: Settings | None = None,
    tensors: Mapping[str, NDArray[Any] | None] | None = None,
    *,
    hidden: int = HIDDEN,
    alignment: int | None = None,
) -> Iterator[Path]:
    """The model's file, with any changes, in a temporary folder of its own."""
    with tempfile.TemporaryDirectory(prefix="gpuready-") as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "probe.gguf"), ARCHITECTURE)
        writer.add_eos_token_id(END)
        writer.add_feed_forward_length(hidden)
        if alignment:
            writer.add_custom_alignment(alignment)
        for name, setting in {**_SETTINGS, **(settings or {})}.items():
            if setting:
                writer.add_key_value(f"{ARCHITECTURE}.{name}", *setting)
        for name, tensor in {**weights(hidden), **(tensors or {})}.items():
            if tensor is not None:
                writer.add_tensor(name, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        yield path
