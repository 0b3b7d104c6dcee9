"""All of an export but its weights: the base model's own files, and what training changed."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

from gpuready.base.console import say
from gpuready.model.files import ModelFiles
from gpuready.model.tokenizer import Tokenizer
from gpuready.model.weights import read_json
from gpuready.training.prompt_format import PromptFormat, Token

_OTHER_TEMPLATES = "additional_chat_templates"
# Not the model card, which describes the base model.
_CARRIED = (
    "config.json", "generation_config.json", "*processor_config.json",
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model", "tokenizer.model.*",
    "*.tiktoken", "chat_template.jinja", "chat_template.json", f"{_OTHER_TEMPLATES}/*.jinja",
    "LICEN[SC]E*", "NOTICE*", "USE_POLICY*",
)  # fmt: skip


def copy_files(base: ModelFiles, out: Path) -> None:
    """Copied, never saved again by transformers: 5 writes settings in a form that 4 ignores."""
    if base.commit:
        _fetch(base)
    settings = (read_json(file) for file in base.folder.glob("*config.json"))
    has_code = any("auto_map" in content for content in settings)
    for pattern in (*_CARRIED, *["*.py"] * has_code):
        for file in filter(Path.is_file, base.folder.glob(pattern)):
            (copy := out / file.relative_to(base.folder)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)


def _fetch(base: ModelFiles) -> None:
    """The checks fetch only what they read. A licence or a slow tokenizer is worth no failure."""
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    if constants.HF_HUB_OFFLINE:
        return
    disable_progress_bars()
    try:
        snapshot_download(base.name, revision=base.commit, allow_patterns=list(_CARRIED))
    except Exception as error:  # the client's exceptions differ between its releases
        say(f"Note: the Hub did not answer ({type(error).__name__}); copying what is cached.")
    finally:
        enable_progress_bars()


def set_format(out: Path, form: PromptFormat) -> None:
    """Change the copy of the base model's tokenizer into the one that was trained with."""
    base = Tokenizer(out)
    if form.template not in (None, PromptFormat.of(base).template):
        _set_template(out, str(form.template))
    _add_tokens(out, base, form.tokens)
    trained = Tokenizer(out, eos_token=form.eos_token)
    form.require_ids_in(trained)
    _set_end_tokens(out, trained)


def _set_template(out: Path, source: str) -> None:
    """In each place where some reader looks, and with no other left to outrank it."""
    (out / "chat_template.jinja").write_text(source, encoding="utf-8")
    shutil.rmtree(out / _OTHER_TEMPLATES, ignore_errors=True)
    _update(out / "tokenizer_config.json", {"chat_template": source})
    if (out / "chat_template.json").exists():
        _update(out / "chat_template.json", {"chat_template": source})


def _add_tokens(out: Path, base: Tokenizer, wanted: tuple[Token, ...]) -> None:
    """In each file that lists the added tokens. One may take the place of a reserved token."""
    known = base.backend.get_added_tokens_decoder()
    new = [t for t in wanted if t.id not in known or known[t.id].content != t.content]
    if not new:
        return
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokens = {str(t.id): {"content": t.content, **flags, "special": t.special} for t in new}
    listed = {t["id"]: t for t in read_json(out / "tokenizer.json").get("added_tokens", [])}
    listed |= {token.id: {"id": token.id, **tokens[str(token.id)]} for token in new}
    _update(out / "tokenizer.json", {"added_tokens": list(listed.values())})
    if decoder := read_json(out / "tokenizer_config.json").get("added_tokens_decoder"):
        _update(out / "tokenizer_config.json", {"added_tokens_decoder": decoder | tokens})
    if (out / "added_tokens.json").exists():
        _update(out / "added_tokens.json", {token.content: token.id for token in new})


def _set_end_tokens(out: Path, trained: Tokenizer) -> None:
    """`generate` and vLLM stop at generation_config.json's tokens, llama.cpp at the tokenizer's."""
    if (end := trained.special.get("eos_token")) != trained.own_eos_token:
        _update(out / "tokenizer_config.json", {"eos_token": end})
        if (out / "special_tokens_map.json").exists():
            _update(out / "special_tokens_map.json", {"eos_token": end})
    file = out / "generation_config.json"
    settings = read_json(file) if file.exists() else _token_ids(read_json(out / "config.json"))
    listed = settings.get("eos_token_id")
    stops = [n for n in (listed if isinstance(listed, list) else [listed]) if n is not None]
    if added := sorted(trained.stop_ids - set(stops)):
        # With that mark, transformers may derive the settings from config.json again.
        unmarked = {"_from_model_config": False} if settings.get("_from_model_config") else {}
        _update(file, settings | unmarked | {"eos_token_id": stops + added})


def _token_ids(config: dict[str, Any]) -> dict[str, Any]:
    """What transformers takes from config.json for as long as there is no generation config."""
    merged = {**(config.get("text_config") or {}), **config}
    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    return {name: merged[name] for name in names if merged.get(name) is not None}


def _update(file: Path, changes: dict[str, Any]) -> None:
    text = json.dumps(read_json(file) | changes, indent=2)
    file.write_text(text + "\n", encoding="utf-8")
