"""Each model that the program loads is a small copy with random weights and the real vocabulary."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import os
import subprocess
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from gpuready.workers.messages.training import MOST_PARAMETERS, ModelJob
from gpuready.workers.observer import script
from gpuready.workers.observer.record import (
    STARTED,
    CannotObserve,
    begin,
    do_without,
    note,
    record,
    settings,
    wrap,
)
from gpuready.workers.observer.setup import dtype_name, loaded_models
from gpuready.workers.observer.steps import Library
from gpuready.workers.protocol import KnownFault

_MARK = "rehearsal_copy_of"  # in its config, so that what the program saves is not shrunk again
_SIZE = "real_parameters"  # in the layers, and in the embedding and the output layer
_WHERE_FROM = ("subfolder", "revision", "variant", "gguf_file", "use_safetensors", "_commit_hash")


class Copy(NamedTuple):
    folder: str
    real: Any  # the two configs
    small: Any


copies: dict[str, Copy] = {}  # by the name that was asked for


def patch_loading(module: Any) -> None:
    original = module.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(
        cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
    ) -> Any:
        name, config = pretrained_model_name_or_path, kwargs.get("config")
        if name is None:  # the weights are given
            return original(cls, name, *args, **kwargs)
        asked, folder = _as_asked(cls, kwargs), name
        if not _is_copy(name):
            if record["stage"] == "starting":
                begin("loading the model")
            small = copies.get(str(name)) or _make_copy(str(name), cls, kwargs.get("revision"))
            kwargs = {key: value for key, value in kwargs.items() if key not in _WHERE_FROM}
            if config is not None and not isinstance(config, str):
                kwargs["config"] = _shrunk(copy.deepcopy(config), small.real, small.small)
            folder = small.folder
        loaded = original(cls, folder, *args, **_for_this_device(kwargs))
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = str(name)
        if settings["gives_plan"]:
            _follow(model, asked)
        return loaded

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)

    @wrap(module.PreTrainedModel, "__init__")
    def _(make: Any, model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        """For a model that is made from a config, with new weights."""
        text = config.get_text_config() if hasattr(config, "get_text_config") else config
        layers, width = (getattr(text, key, 0) or 0 for key in ("num_hidden_layers", "hidden_size"))
        inner = getattr(text, "intermediate_size", None)
        in_a_layer = width * (4 * width + 3 * (inner if isinstance(inner, int) else 3 * width))
        if layers * in_a_layer > MOST_PARAMETERS and not module.nn.Linear(1, 1).weight.is_meta:
            raise CannotObserve(
                "it makes a large model from a config, and we shrink only those loaded"
            )
        make(model, config, *args, **kwargs)


def _as_asked(kind: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    quantization = kwargs.get("quantization_config")
    described = getattr(quantization, "to_dict", lambda: quantization or {})()
    return {
        **{key: value for key, value in described.items() if "bit" in key},
        **{key: kwargs[key] for key in ("load_in_4bit", "load_in_8bit") if key in kwargs},
        "other_quantization": described.get("quant_method", "bitsandbytes") != "bitsandbytes",
        "attn_implementation": _attention(kwargs),
        "device_map": str(kwargs.get("device_map")),
        "revision": kwargs.get("revision"),
        "trust_remote_code": not kind.__module__.startswith("transformers."),
    }


def _attention(kwargs: dict[str, Any]) -> Any:
    """The Auto classes move it into the config."""
    moved = getattr(kwargs.get("config"), "_attn_implementation", None)
    return kwargs.get("attn_implementation") or moved


def _follow(model: Any, asked: dict[str, Any]) -> None:
    from gpuready.workers.observer.loops import watch_forward

    name, dtype = getattr(model.config, _MARK), model.get_input_embeddings().weight.dtype
    real = {"model": name, "dtype": dtype_name(dtype), "parameters": getattr(model.config, _SIZE)}
    real["saved_bits"] = _saved_bits(copies.get(model.name_or_path))
    is_quantized = asked.get("load_in_4bit") or asked.get("load_in_8bit")
    loaded_models.add(model)
    model.as_loaded = asked | real, script.mark("model")
    if is_quantized and not getattr(model, "is_quantized", False):
        # peft and TRL choose their types by either flag, and the other imports bitsandbytes.
        model.is_loaded_in_8bit = True
    watch_forward(model)


def _saved_bits(found: Copy | None) -> int | None:
    """Of a model that was saved quantized."""
    saved = getattr(found and found.real, "quantization_config", None) or {}
    return 4 if saved.get("load_in_4bit") else 8 if saved.get("load_in_8bit") else saved.get("bits")


def patch_quantization(module: Any) -> None:
    @wrap(module.BitsAndBytesConfig, "post_init")
    def _(check: Any, config: Any) -> None:
        script.mark("quantization")
        with contextlib.suppress(ImportError):  # some releases look for bitsandbytes here
            check(config)


def mark_adapters(module: Any) -> None:
    @wrap(module.PeftConfig, "__post_init__")
    def _(check: Any, config: Any) -> None:
        script.mark("adapter")
        check(config)


def patch_adapters(module: Any) -> None:
    """An adapter of the real model does not fit the copy, which gets a new one of the same kind."""

    @wrap(module, "load_peft_weights")
    def _(load: Any, model_id: Any, *args: Any, **kwargs: Any) -> Any:
        script.mark("PeftModel.from_pretrained")
        files = list(Path(model_id).glob("adapter_model.*"))
        is_new = all(file.stat().st_mtime >= STARTED for file in files)
        if os.path.isdir(model_id) and is_new:
            return load(model_id, *args, **kwargs)
        do_without("the weights of an earlier adapter")
        return {}

    @wrap(module, "set_peft_model_state_dict")
    def _(place: Any, model: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
        nothing = SimpleNamespace(missing_keys=[], unexpected_keys=[])
        return place(model, weights, *args, **kwargs) if weights else nothing


def _is_copy(name: Any) -> bool:
    config = Path(name, "config.json")
    return os.path.isfile(config) and _MARK.encode() in config.read_bytes()


def _make_copy(name: str, kind: Any, revision: str | None) -> Copy:
    import transformers

    # The program has been allowed to import this class, so its code is trusted already.
    trusted = not kind.__module__.startswith("transformers.")
    job = cast(ModelJob, {"folder": name, "trust_remote_code": trusted, "attention": None})
    folder = os.path.join(settings["scratch"], f"model-{zlib.crc32(name.encode())}")
    real = transformers.AutoConfig.from_pretrained(
        name, revision=revision, trust_remote_code=trusted
    )
    try:
        if not os.path.isdir(folder):  # or an earlier program of the same command has made it
            save_copy(job, copy.deepcopy(real), folder)
    except KnownFault:
        raise
    except Exception:
        # Its files have been checked only if it is the base model.
        if _fails_alone(job, revision, folder) and name in settings["names"]:
            raise
    else:
        if not os.path.isdir(folder):
            _fails_alone(job, revision, folder)
    if not os.path.isdir(folder):
        raise CannotObserve(f"no small copy of {name} runs")
    small = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    if not copies:
        note(layers=getattr(small.get_text_config(), "num_hidden_layers", 0))
    copies[name] = Copy(folder, real, small)
    return copies[name]


def _fails_alone(job: ModelJob, revision: str | None, folder: str) -> bool:
    """In a new process, since a trainer's patches may keep any plain model from being built."""
    source = {"revision": revision, "trust_remote_code": job["trust_remote_code"]}
    real = f"transformers.AutoConfig.from_pretrained({job['folder']!r}, **{source!r})"
    code = f"import transformers, {__name__} as m; m.save_copy({job!r}, {real}, {folder!r})"
    return subprocess.run([sys.executable, "-c", code], check=False).returncode != 0


def save_copy(job: ModelJob, real: Any, folder: str) -> None:
    """If one runs."""
    import torch

    from gpuready.workers.training.model import build, load_on_meta
    from gpuready.workers.training.small_model import make_small_model

    if settings["shapes"] and job["folder"] in settings["names"]:
        load_on_meta(job, settings["shapes"])
    dtype = getattr(real, "dtype", None) or getattr(real, "torch_dtype", None)
    with torch.random.fork_rng(devices=[]):
        for every_layer in dict.fromkeys((settings["every_layer"], False)):
            torch.manual_seed(0)
            model = make_small_model(job, real=real, whole_vocabulary=True, every_layer=every_layer)
            if model is not None:
                setattr(model.config, _MARK, job["folder"])
                setattr(model.config, _SIZE, _parameters(build(job, copy.deepcopy(real))))
                Library.running(model.to(dtype or torch.float32).save_pretrained, folder)
                return


def _parameters(model: Any) -> tuple[int, int]:
    ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    in_vocabulary = sum(weight.numel() for weight in {layer.weight for layer in ends})
    return model.num_parameters() - in_vocabulary, in_vocabulary


def _shrunk(config: Any, real: Any, small: Any) -> Any:
    """The program's own config, with the sizes that differ between those two."""
    for key, value in vars(small).items():
        if hasattr(value, "get_text_config"):
            _shrunk(getattr(config, key), getattr(real, key), value)
        elif not key.startswith("_") and key != "architectures" and value != vars(real).get(key):
            setattr(config, key, value)
    if vars(config).pop("quantization_config", None):
        do_without("the model's own quantization")
    return config


def _for_this_device(kwargs: dict[str, Any]) -> dict[str, Any]:
    if not settings["stands_in"]:
        return kwargs
    import torch

    kwargs = {
        key: value for key, value in kwargs.items() if key not in ("device_map", "max_memory")
    }
    if not settings["gives_plan"]:  # which has the types already
        kwargs.pop("torch_dtype", None)
        kwargs["dtype"] = torch.float32
    if (attention := _attention(kwargs)) not in (None, "sdpa", "eager"):
        do_without(str(attention))
        kwargs["attn_implementation"] = "sdpa"
    if quantization := kwargs.get("quantization_config"):
        if getattr(quantization, "load_in_4bit", False) and importlib.util.find_spec(
            "bitsandbytes"
        ):
            kwargs["quantization_config"] = quantization = copy.copy(quantization)
            quantization.bnb_4bit_compute_dtype = torch.float32
        else:
            do_without("quantization")
            del kwargs["quantization_config"]
    return kwargs
