"""Putting a job's LoRA adapter on a model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import peft

from gpuready.workers.messages.training import Lora, ModelJob
from gpuready.workers.protocol import KnownFault
from gpuready.workers.training.model import build, make_room_for, read_config

ALL_LINEAR = "all-linear"
# Of each adapter's two factors, the one that starts at zero.
_ZERO_AT_FIRST = (".lora_B.", ".lora_embedding_A.")


def add_adapter(model: Any, job: ModelJob, checkpoint: str | None = None) -> Any:
    """A checkpoint says which layers it has, since another release may have chosen others."""
    if job["gradient_checkpointing"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if checkpoint:
        config = peft.LoraConfig.from_pretrained(checkpoint)
        config.inference_mode = False
        return peft.get_peft_model(model, config)
    if job["lora"] is None:
        return model
    make_room_for(model, job["lora"]["token_ids"])  # one that was built, not loaded, has none yet
    targets = job["lora"]["targets"]
    if isinstance(targets, str) or ALL_LINEAR not in targets:
        return _adapt(model, job, targets)
    if not (named := set(targets) - {ALL_LINEAR}):
        return _adapt(model, job, ALL_LINEAR)
    # peft takes all-linear only alone, so it first says on an empty model what that stands for.
    make_room_for(empty := build(job, read_config(job)), job["lora"]["token_ids"])
    config = _adapt(empty, job, ALL_LINEAR).active_peft_config
    config.target_modules = {*config.target_modules, *named}
    config.base_model_name_or_path = None
    return peft.get_peft_model(model, config)


def has_learnt(weights: Mapping[str, Any], adapter: str = "default") -> bool:
    return any(
        parameter.any()
        for name, parameter in weights.items()
        if any(f"{factor}{adapter}" in name for factor in _ZERO_AT_FIRST)
    )


def _adapt(model: Any, job: ModelJob, targets: str | list[str]) -> Any:
    lora = job["lora"]
    assert lora is not None
    parameters = {"target_parameters": lora["target_parameters"]}  # peft 0.17 and later
    config = peft.LoraConfig(
        r=lora["r"],
        lora_alpha=lora["alpha"],
        lora_dropout=lora["dropout"],
        bias=lora["bias"],
        task_type="CAUSAL_LM",
        target_modules=targets or ([] if lora["target_parameters"] else None),
        modules_to_save=lora["modules_to_save"] or None,
        trainable_token_indices=_token_rows(model, lora),
        exclude_modules=_outside_text_model(model),
        **(parameters if lora["target_parameters"] else {}),
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        if _matches_something(model, config):
            raise
        example = next(name for name, m in model.named_modules() if hasattr(m, "in_features"))
        raise KnownFault(
            "model.unknown-target",
            f"{targets} matches no layer of the text model, whose names are like {example}",
            "match such a name whole, list the layers' last names, or use all-linear",
        ) from error


def _token_rows(model: Any, lora: Lora) -> list[int] | dict[str, list[int]] | None:
    """peft itself follows a tie to the output layer. A layer that is trained whole needs none."""
    if not (ids := lora["token_ids"]):
        return None
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = [
        name for name, module in model.named_modules() if module is embedding or module is head
    ]
    whole = tuple(f".{name}" for name in lora["modules_to_save"])
    if not (frozen := [name for name in names if not f".{name}".endswith(whole)]):
        return None
    return ids if embedding.weight is head.weight else dict.fromkeys(frozen, ids)


def _matches_something(model: Any, config: Any) -> bool:
    from peft.tuners.tuners_utils import check_target_module_exists

    return (
        config.target_modules in (ALL_LINEAR, None)
        or bool(getattr(config, "target_parameters", None))
        or any(check_target_module_exists(config, name) for name, _ in model.named_modules())
    )


def _outside_text_model(model: Any) -> str | None:
    """A pattern for a multimodal wrapper's other towers, which text never reaches."""
    if model.config.get_text_config() is model.config:
        return None
    kept = (model.get_decoder(), model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if any(module is m for m in kept)]
    return rf"(?!({'|'.join(map(re.escape, names))})(\.|$)).*" if all(names) else None
