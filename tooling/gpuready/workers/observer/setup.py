"""A training's settings as it starts, under the libraries' own names, for the plan."""

from __future__ import annotations

import enum
import gc
import os
import re
import sys
import weakref
from typing import Any

from gpuready.workers.messages.observer import Line
from gpuready.workers.observer import launchers, script
from gpuready.workers.observer.card import visible_cards
from gpuready.workers.observer.devices import widen
from gpuready.workers.observer.record import begin, note, record, settings

_OF_ADAPTERS = (
    "r", "lora_alpha", "lora_dropout", "bias", "target_modules", "target_parameters",
    "modules_to_save", "peft_type", "use_dora",
)  # fmt: skip
_OF_LINEAR_LAYERS = ("in_features", "nf")  # the second is GPT-2's

loaded_models: weakref.WeakSet[Any] = weakref.WeakSet()


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, list | tuple | set):
        return sorted(map(_plain, value), key=str)
    return value if isinstance(value, str | int | float | dict | None) else str(value)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def start_training(whole: Any, base: Any, given: dict[str, Any], reference: Any = None) -> None:
    """`base` is the transformers model in `whole`. `given` has the trainer's own settings."""
    values = _of_model(whole, base)
    values |= {key: value for key, value in given.items() if key in ("trainer", "has_own_loss")}
    loaded, places = vars(base).get("as_loaded") or (dict[str, Any](), dict[str, Line]())
    if settings["gives_plan"]:
        values = {**given, **script.values, **launchers.precision(), **loaded, **values}
        values["modules"] = _modules(whole) if values["peft_type"] else {}
        values |= {"launched": launchers.launched(), "folder": os.getcwd()}
        values["other_bytes"] = _bytes_of_others([*whole.modules(), reference])
        values["flags"] = [word.partition("=")[0] for word in sys.argv if word.startswith("--")]
        if (head := base.get_output_embeddings()) is not None:
            head.register_forward_hook(_note_logits)
        values["gpus"] = visible_cards() or sys.modules["torch"].cuda.device_count()
    plain = {key: _plain(value) for key, value in values.items() if "token" not in key.split("_")}
    training = {"values": plain, "lines": script.lines | places, "losses": []}
    note(trainings=[*record["trainings"], training])
    begin("reading the batches")
    widen(whole)


def _bytes_of_others(counted: list[Any]) -> int:
    """Of the real models that are still loaded beside this one, such as a teacher."""
    if len(loaded_models) > 1:
        gc.collect()
    others = (model for model in loaded_models if model not in counted)
    return sum(_bytes_of(model.as_loaded[0]) for model in others)


def _bytes_of(loaded: dict[str, Any]) -> int:
    """bitsandbytes leaves the embedding and the output layer as they are."""
    whole = 32 if loaded["dtype"] == "float32" else 16
    bits = 4 if loaded.get("load_in_4bit") else 8 if loaded.get("load_in_8bit") else whole
    in_layers, in_vocabulary = loaded["parameters"]
    return int(in_layers * (loaded["saved_bits"] or bits) + in_vocabulary * whole) // 8


def _modules(whole: Any) -> dict[str, bool]:
    """Their names without any layer's number, and whether LoRA could adapt each."""
    return {
        re.sub(r"\.\d+(?=\.|$)", ".0", name): not vars(module).keys().isdisjoint(_OF_LINEAR_LAYERS)
        for name, module in whole.named_modules()
        if not re.search("lora_|base_layer|original_module|modules_to_save", name)
    }


def _note_logits(head: Any, inputs: Any, logits: Any) -> None:
    """A fused loss takes the head's weight, or calls it on a few tokens at a time."""
    if logits.ndim == 3 and logits.requires_grad:
        record["trainings"][-1]["values"]["holds_logits"] = True


def _of_model(whole: Any, base: Any) -> dict[str, Any]:
    trained = {name: p for name, p in whole.named_parameters() if p.requires_grad}
    own = dict(base.named_parameters())
    adapters: dict[str, Any] = next(
        filter(None, (vars(m).get("peft_config") for m in whole.modules())), {}
    )
    adapter = next(iter(adapters.values()), None)
    is_partial = adapter is None and not all(p.requires_grad for p in own.values())
    is_causal = base.can_generate() and not base.config.is_encoder_decoder
    return {
        **{name: getattr(adapter, name, None) for name in _OF_ADAPTERS},
        "embedding_dtype": dtype_name(base.get_input_embeddings().weight.dtype),
        "trained_dtypes": {dtype_name(p.dtype) for p in trained.values()},
        "trained_names": [name for name in own if own[name].requires_grad] if is_partial else None,
        "is_checkpointed": base.is_gradient_checkpointing,
        "is_causal": is_causal,
        "is_classifier": bool(re.search("Classif|QuestionAnswering", type(base).__name__)),
    }
