"""A tokenizer in a GGUF file: in llama.cpp's terms for it, and whole for us."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import gguf
import msgspec

from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write
from gpuready.engine.architectures import Architecture
from gpuready.engine.errors import Unsupported
from gpuready.engine.llama_cpp import ignored_setting
from gpuready.model.errors import Damaged, NoTemplate
from gpuready.model.tokenizer import Tokenizer
from gpuready.model.weights import read_json

_WHOLE_TOKENIZER = gguf.Keys.Tokenizer.HF_JSON
_OUR_SETTINGS = "gpuready.tokenizer.v1"
# The last is written last, since it marks the folder as whole.
_FILES = {
    "tokenizer_config.json": _OUR_SETTINGS,
    "generation_config.json": _OUR_SETTINGS,
    "tokenizer.json": _WHOLE_TOKENIZER,
}
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
_GPT_4O = _TEKKEN.replace(r"\p{N}| ", r"\p{N}{1,3}| ").replace("|", _SUFFIXES, 2)
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?"
    "[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
# llama.cpp does not read a tokenizer's splitting rules: it knows some by name.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST, "ByteLevel"): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST, "ByteLevel"): "qwen2",
    (_TEKKEN, "ByteLevel"): "tekken",
    (_GPT_4O, "ByteLevel"): "gpt-4o",
    (*_DEEPSEEK, "ByteLevel"): "deepseek-v3",
}
_ONLY_OURS = "only-gpuready-runs-this-file"  # llama.cpp stops at a kind of tokenizer that it lacks


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, architecture: Architecture) -> str | None:
    """If llama.cpp would run the file wrongly, it is made to refuse it, and this says why."""
    vocab, unused = architecture.vocab, architecture.family.unused_tokens
    if not (folder / "tokenizer.json").exists():  # the file then takes token ids only
        writer.add_tokenizer_model("none")
        return None
    tokenizer = Tokenizer(folder)
    beyond = (tokenizer.backend.id_to_token(n) for n in range(vocab, tokenizer.largest_id + 1))
    if any(token not in unused for token in beyond):
        raise Unsupported(
            f"a tokenizer with ids up to {tokenizer.largest_id} on a model of {vocab} tokens",
            "resize the model's embeddings, or use the tokenizer that it was trained with",
        )
    description = read_json(folder / "tokenizer.json")
    tokens = [tokenizer.backend.id_to_token(number) for number in range(vocab)]
    kind = _add_algorithm(writer, description, tokens)
    obstacle = None if kind else "it has no name for this tokenizer's rules"
    if setting := ignored_setting(architecture):
        obstacle = f"it ignores this model's {setting}"
    writer.add_tokenizer_model(kind if kind and not obstacle else _ONLY_OURS)
    writer.add_token_list([token or f"[PAD{number}]" for number, token in enumerate(tokens)])
    writer.add_token_types(_token_types(tokenizer, tokens, description["model"]))
    for ours, theirs in _ROLES.items():
        if (number := tokenizer.id_of(f"{ours}_token")) is not None:
            writer.add_uint32(f"tokenizer.ggml.{theirs}_token_id", number)
    if description["model"].get("byte_fallback"):  # Llama's puts a space first, and Gemma's none
        first = tokenizer.backend.encode("a", add_special_tokens=False).tokens[:1]
        writer.add_add_space_prefix("".join(first).startswith("▁"))
    opening = tokenizer.encode("", add_special_tokens=True)[:1]
    writer.add_add_bos_token(opening == [tokenizer.id_of("bos_token")])

    settings: dict[str, Any] = {**tokenizer.special, "eos_token_id": sorted(tokenizer.stop_ids)}
    with contextlib.suppress(NoTemplate):
        settings["chat_template"] = tokenizer.template.source
        writer.add_chat_template(tokenizer.template.source)
    try:
        text = msgspec.json.encode(settings).decode()
    except UnicodeEncodeError as error:
        raise Damaged(
            "the chat template or a special token holds half of a Unicode surrogate pair",
            "correct the \\ud... escape in tokenizer_config.json",
        ) from error
    writer.add_string(_WHOLE_TOKENIZER, json.dumps(description, separators=(",", ":")))
    writer.add_string(_OUR_SETTINGS, text)
    return obstacle


def extract_tokenizer(model: Path, folder: Path) -> None:
    """Write the files that `Tokenizer` reads, from a GGUF that `add_tokenizer` filled."""
    try:
        fields = gguf.GGUFReader(model).fields
    except (ValueError, LookupError, OverflowError, RecursionError) as error:
        raise Damaged(f"{model} is not a whole GGUF file: {error}", "export it again") from error
    if gguf.Keys.Tokenizer.LIST not in fields and gguf.Keys.Tokenizer.MODEL in fields:
        raise UserError(
            f"{model} has no tokenizer, so it takes only token ids",
            "put tokenizer.json in the model's folder, and convert it again",
        )
    if _OUR_SETTINGS not in fields:
        raise UserError(
            f"{model} was not written by gpuready, so we cannot rebuild its tokenizer",
            "name the original model or its folder instead",
        )
    for name, key in _FILES.items():
        try:
            text = fields[key].contents()
            msgspec.json.decode(text, type=dict[str, Any])
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise Damaged(f"{model} has damaged text in {key}", "export it again") from error
        atomic_write(folder / name, text)


def _add_algorithm(
    writer: gguf.GGUFWriter, description: dict[str, Any], tokens: list[str | None]
) -> str | None:
    """Returns llama.cpp's name for this kind of tokenizer, if it has one."""
    model = description["model"]
    merges = [
        merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", ())
    ]
    if model.get("byte_fallback"):
        # SentencePiece joins the pair whose result scores highest, so rank stands in for score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token or "", len(merges))) for token in tokens])
        return "llama"
    splitter = description.get("pre_tokenizer") or {}
    steps = tuple(
        step.get("pattern", {}).get("Regex") or step.get("type")
        for step in splitter.get("pretokenizers", [splitter])
    )
    if steps not in _SPLITTERS:
        return None
    writer.add_tokenizer_pre(_SPLITTERS[steps])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    return "gpt2"


def _token_types(
    tokenizer: Tokenizer, tokens: list[str | None], model: dict[str, Any]
) -> list[gguf.TokenType]:
    added = tokenizer.backend.get_added_tokens_decoder()

    def kind(number: int, token: str | None) -> gguf.TokenType:
        if token is None:
            return gguf.TokenType.UNUSED
        if number in tokenizer.control_tokens:
            return gguf.TokenType.CONTROL
        if model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            return gguf.TokenType.BYTE
        return gguf.TokenType.USER_DEFINED if number in added else gguf.TokenType.NORMAL

    return [kind(number, token) for number, token in enumerate(tokens)]
