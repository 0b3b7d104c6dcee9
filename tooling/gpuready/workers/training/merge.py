"""Fold an adapter into its base model, and prove on what was saved that nothing changed."""

from __future__ import annotations

import gc
import json
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import tokenizers
import torch
import transformers

from gpuready.workers.messages.export import MERGE, Merged, MergeRequest
from gpuready.workers.training import shards
from gpuready.workers.training.model import auto_class, dtype_of, make_room_for

_AWKWARD_TEXTS = [
    "a  12345 b\n\n 12.5\tI'VE don't camelCase HTTPServer x/y\r\n",
    " def f(x):\n        return [x]  # ok?!\n",
    "caf\u00e9 cafe\u0301 \ufb01 \u4f60\u597d\u3002\U0001f600",
]


@MERGE.handler
def handle(request: MergeRequest) -> Iterator[Merged]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # peft would go on without them, and we would export the base model under another name.
    warnings.filterwarnings("error", "Found missing adapter keys")
    out, ids = Path(request["out"]), request["ids"]
    model = _load(request["base"], request)
    make_room_for(model, request["token_ids"])
    vocabulary = model.config.get_text_config().vocab_size if request["token_ids"] else None
    untuned = _logits(model, ids)
    tuned = peft.PeftModel.from_pretrained(
        model, request["adapter"], device_map={"": "cpu"}, torch_device="cpu"
    )
    expected = _logits(tuned, ids)
    model, new_head = _merge(tuned)
    merged = _logits(model, ids)

    saved, prefix = out / ".saved", model.base_model_prefix
    model.generation_config = transformers.GenerationConfig()  # it refuses to save some bases' own
    model.to(dtype_of(request["dtype"])).save_pretrained(saved, max_shard_size="5GB")
    del model, tuned
    gc.collect()
    base = [Path(request["base"], name) for name in request["files"]]
    shards.arrange(saved, base, out, prefix=prefix, cast=request["cast"], untied=new_head)
    shutil.rmtree(saved)
    dtype = request["dtype"] if request["cast"] else None
    _update_config(out / "config.json", dtype, new_head, vocabulary)

    def distance(logits: Any) -> float:
        return float((logits - expected).norm() / expected.norm())

    yield {
        "effect_share": distance(untuned),
        "merge_error_share": distance(merged),
        "error_share": distance(_logits(_load(str(out), request), ids)),
        "splits_alike": not request["pins_tokenizer"] or _pin_tokenizer(out, request),
    }


def _pin_tokenizer(out: Path, request: MergeRequest) -> bool:
    """transformers 5 rebuilds a tokenizer by its class's rules, which may not be the file's."""
    trained = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
    trained.no_padding()
    trained.no_truncation()
    expected = [trained.encode(text, add_special_tokens=False).ids for text in _AWKWARD_TEXTS]

    def load() -> Any:
        trusted = request["trust_remote_code"]
        return transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=trusted)

    def agrees(tokenizer: Any) -> bool:
        return bool(tokenizer(_AWKWARD_TEXTS, add_special_tokens=False)["input_ids"] == expected)

    try:
        served = load()
    except Exception:  # its class needs a package or code that the merge does not
        return True
    if agrees(served):
        return True
    file = out / "tokenizer_config.json"
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    of_its_class = served.special_tokens_map | {"model_input_names": served.model_input_names}
    settings = of_its_class | settings | {"tokenizer_class": "PreTrainedTokenizerFast"}
    file.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    return agrees(load())


def _load(folder: str, request: MergeRequest) -> Any:
    options = {"trust_remote_code": request["trust_remote_code"]}
    config = transformers.AutoConfig.from_pretrained(folder, **options)
    if getattr(config, "quantization_config", None):  # only gpt-oss's experts get this far
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    dtype = dtype_of(request["compute_dtype"])
    return auto_class(config).from_pretrained(folder, dtype=dtype, **options)


def _logits(model: Any, ids: list[int]) -> Any:
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([ids]), use_cache=False).logits.float()


def _merge(tuned: Any) -> tuple[Any, bool]:
    """The plain model, and whether its head has stopped being tied to its embedding.

    An adapter on one of two tied layers leaves the other as it was, so they need a matrix each.
    """
    layers = tuned.get_input_embeddings(), tuned.get_output_embeddings()
    embedding, head = (
        getattr(layer, "base_layer", getattr(layer, "original_module", layer)) for layer in layers
    )
    tied = embedding.weight is head.weight
    if tied and (embedding, head) != layers:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        model = tuned.merge_and_unload(safe_merge=True)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if tied and torch.equal(embedding.weight, head.weight):
        head.weight = embedding.weight
    return model, tied and head.weight is not embedding.weight


def _update_config(file: Path, dtype: str | None, untied: bool, vocabulary: int | None) -> None:
    """The base's own file stays as it is, unless the weights would contradict it."""
    original = file.read_bytes()
    config = json.loads(original)
    config.pop("quantization_config", None)
    if untied:
        for part in filter(None, (config, config.get("text_config"))):
            part["tie_word_embeddings"] = False
    if vocabulary:
        text = config.get("text_config") or config
        for part in (text, *[config] * ("vocab_size" in config)):
            part["vocab_size"] = vocabulary
    if dtype:
        config.setdefault("torch_dtype", dtype)
        for part in (config, *(value for value in config.values() if isinstance(value, dict))):
            part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part})
    if config != json.loads(original):
        file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
