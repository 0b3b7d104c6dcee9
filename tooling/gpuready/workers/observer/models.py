"""Each model that the program loads is a small copy with random weights and the real vocabulary."""

from __future__ import annotations

import copy
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple, cast

from gpuready.workers.messages.training import ModelJob
from gpuready.workers.observer.record import (
    CannotObserve,
    begin,
    do_without,
    note,
    record,
    settings,
)
from gpuready.workers.protocol import KnownFault

_MARK = "is_rehearsal_copy"  # in its config, so that what the program saves is not shrunk again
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
        if _is_copy(name):
            return original(cls, name, *args, **_for_this_device(kwargs))
        if record["stage"] == "starting":
            begin("loading the model")
        small = copies.get(str(name)) or _make_copy(str(name), cls, kwargs.get("revision"))
        kwargs = {key: value for key, value in kwargs.items() if key not in _WHERE_FROM}
        if config is not None and not isinstance(config, str):
            kwargs["config"] = _shrunk(copy.deepcopy(config), small.real, small.small)
        loaded = original(cls, small.folder, *args, **_for_this_device(kwargs))
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = str(name)
        return loaded

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def _is_copy(name: Any) -> bool:
    config = Path(name, "config.json")
    return os.path.isfile(config) and _MARK.encode() in config.read_bytes()


def _make_copy(name: str, kind: Any, revision: str | None) -> Copy:
    import transformers

    # The program has been allowed to import this class, so its code is trusted already.
    trusted = not kind.__module__.startswith("transformers.")
    job = cast(ModelJob, {"folder": name, "trust_remote_code": trusted, "attention": None})
    folder = os.path.join(settings["scratch"], f"model-{os.getpid()}-{len(copies)}")

    def fails_alone() -> bool:
        """A trainer's patches may keep any plain model from being built or run."""
        code = f"import {__name__} as models; models.save_copy(*{(job, revision, folder)!r})"
        return subprocess.run([sys.executable, "-c", code], check=False).returncode != 0

    try:
        save_copy(job, revision, folder)
    except Exception as error:
        if isinstance(error, KnownFault) or fails_alone():
            raise
    else:
        if not os.path.isdir(folder):
            fails_alone()
    if not os.path.isdir(folder):
        raise CannotObserve(f"no small copy of {name} runs")
    small = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    if not copies:
        note(layers=getattr(small.get_text_config(), "num_hidden_layers", 0))
    copies[name] = Copy(folder, _real_config(job, revision), small)
    return copies[name]


def _real_config(job: ModelJob, revision: str | None) -> Any:
    from transformers import AutoConfig

    trusted = job["trust_remote_code"]
    return AutoConfig.from_pretrained(job["folder"], revision=revision, trust_remote_code=trusted)


def save_copy(job: ModelJob, revision: str | None, folder: str) -> None:
    """If one runs."""
    import torch

    from gpuready.workers.training.model import load_on_meta
    from gpuready.workers.training.small_model import make_small_model

    if settings["shapes"] and job["folder"] in settings["names"]:
        load_on_meta(job, settings["shapes"])
    real, every_layer = _real_config(job, revision), settings["every_layer"]
    dtype = None if settings["stands_in"] else getattr(real, "dtype", None)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = make_small_model(job, real=real, whole_vocabulary=True, every_layer=every_layer)
    if model is not None:
        setattr(model.config, _MARK, True)
        model.to(dtype or torch.float32).save_pretrained(folder)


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

    config, kwargs = kwargs.get("config"), dict(kwargs)
    for key in ("device_map", "max_memory", "torch_dtype"):
        kwargs.pop(key, None)
    kwargs["dtype"] = torch.float32
    # The Auto classes move it into the config.
    attention = kwargs.get("attn_implementation") or getattr(config, "_attn_implementation", None)
    if attention not in (None, "sdpa", "eager"):
        do_without(str(attention))
        kwargs["attn_implementation"] = "sdpa"
    if quantization := kwargs.get("quantization_config"):
        if quantization.to_dict().get("load_in_4bit") and importlib.util.find_spec("bitsandbytes"):
            quantization.bnb_4bit_compute_dtype = torch.float32
        else:
            do_without("quantization")
            del kwargs["quantization_config"]
    return kwargs
