"""The base model of a job: its class, its precision and its quantization."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

from gpuready.workers.messages.training import ModelJob
from gpuready.workers.protocol import KnownFault
from gpuready.workers.training import patches

_SAVE_AGAIN = "use the config.json that came with these weights, or download the model again"


def dtype_of(name: str) -> Any:
    return getattr(torch, name)


def read_config(job: ModelJob) -> Any:
    trusted = job["trust_remote_code"]
    config = transformers.AutoConfig.from_pretrained(job["folder"], trust_remote_code=trusted)
    config.get_text_config().use_cache = False
    return config


def auto_class(config: Any) -> Any:
    """Some multimodal wrappers, such as Mistral 3, are not registered as causal language models."""
    only_multimodal = (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    if only_multimodal:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def build(job: ModelJob, config: Any, device: str = "meta", **options: Any) -> Any:
    """With random weights, or on the meta device with none."""
    kind = auto_class(config)
    if type(config) not in kind._model_mapping:  # a user's script may train such a model
        others = (transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForMaskedLM)
        kind = next((other for other in others if type(config) in other._model_mapping), kind)
    with torch.device(device):
        return kind.from_config(config, trust_remote_code=job["trust_remote_code"], **options)


def load_model(job: ModelJob) -> Any:
    patches.use_fused_attention()
    config, quantization, options = read_config(job), job["quantization"], {}
    if quantization and (saved := getattr(config, "quantization_config", None)):
        # transformers keeps the saved settings, whose bf16 this GPU may lack.
        config.quantization_config = saved | {
            "bnb_4bit_compute_dtype": quantization["compute_dtype"]
        }
    elif quantization:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quantization["quant_type"],
            bnb_4bit_use_double_quant=quantization["double_quant"],
            bnb_4bit_compute_dtype=dtype_of(quantization["compute_dtype"]),
        )
    device = "cpu" if job["device"] == "cpu" else int(os.environ.get("LOCAL_RANK", "0"))
    model, loading = auto_class(config).from_pretrained(
        job["folder"],
        config=config,
        dtype=dtype_of(job["precision"]),
        attn_implementation=job["attention"],
        trust_remote_code=job["trust_remote_code"],
        device_map={"": device},
        output_loading_info=True,
        use_kernels=False,  # they come from the Hub, and only on a GPU, so no rehearsal tries them
        **options,
    )
    _require_all_weights(loading)
    if quantization:
        patches.keep_4bit_weights_trainable(model)
    make_room_for(model, job["lora"]["token_ids"] if job["lora"] else ())
    model.name_or_path = model.config.name_or_path = job["name"]
    return model


def make_room_for(model: Any, token_ids: Sequence[int]) -> None:
    """New rows start at the mean of the others, so that every process makes the same ones."""
    rows = model.get_input_embeddings().weight.shape[0]
    if (needed := max(token_ids, default=0) + 1) <= rows:
        return
    model.resize_token_embeddings(needed, mean_resizing=False)
    with torch.no_grad():
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            for parameter in layer.parameters():
                parameter[rows:] = parameter[:rows].mean(0)


def load_on_meta(job: ModelJob, shapes: Mapping[str, Sequence[int]]) -> Any:
    """The real model, loaded by transformers from tensors with these names and shapes, no data."""
    empty = build(job, read_config(job))
    if not shapes:
        return empty
    tensors = {name: torch.empty(tuple(shape), device="meta") for name, shape in shapes.items()}
    _, loading = type(empty).from_pretrained(
        None,
        config=empty.config,
        state_dict=tensors,
        device_map="meta",
        use_kernels=False,
        ignore_mismatched_sizes=True,  # so that they are listed, not just logged
        output_loading_info=True,
    )
    for mismatch in sorted(loading["mismatched_keys"]):
        name = mismatch if isinstance(mismatch, str) else mismatch[0]
        held = f", and the weights hold {list(shapes[name])}" if name in shapes else ""
        wanted = list(empty.state_dict()[name].shape)
        raise KnownFault("model.damaged", f"config.json makes {name} {wanted}{held}", _SAVE_AGAIN)
    _require_all_weights(loading)
    return empty


def _require_all_weights(loading: Mapping[str, Any]) -> None:
    """transformers makes up the missing ones at random, and only logs it."""
    if not (missing := sorted(loading["missing_keys"])):
        return
    lack = f"the model's weights lack {', '.join(missing[:3])}"
    lack += f" and {len(missing) - 3:,} more" if len(missing) > 3 else ""
    unexpected = sorted(loading["unexpected_keys"])
    if twin := next((name for name in unexpected if name.endswith(f".{missing[-1]}")), None):
        prefix = twin.removesuffix(missing[-1])
        raise KnownFault(
            "model.damaged",
            f"{lack}: their names begin with `{prefix}`, from a wrapper such as torch.compile",
            f"save the unwrapped model, or take `{prefix}` off the tensors' names",
        )
    raise KnownFault("model.damaged", lack, _SAVE_AGAIN)


def weights_not_finite(model: Any) -> list[str]:
    """The names of those that hold NaN or infinity. A 4-bit weight shows it in its scales."""

    def values(parameter: Any) -> Any:
        state = getattr(parameter, "quant_state", None)
        return parameter if state is None else (state.state2 or state).absmax

    return [name for name, p in model.named_parameters() if not torch.isfinite(values(p)).all()]
