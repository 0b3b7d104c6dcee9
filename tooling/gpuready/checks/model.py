"""Can the base model be had, and does the recipe fit it? No weights are downloaded."""

from __future__ import annotations

import re
from collections.abc import Iterable

from gpuready.base.console import plural, size
from gpuready.base.suggestions import suggest
from gpuready.checks.facts import Facts
from gpuready.checks.framework import check
from gpuready.findings import Finding, failed, passed, skipped, warned
from gpuready.machine.target import Target
from gpuready.model.errors import ModelError, NotCached

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def _finding(facts: Facts, error: ModelError) -> Finding:
    if isinstance(error, NotCached):
        return skipped(f"{error.message}, and --quick uses no network")
    return failed(error.code, error.message, error.fix, facts.recipe_place("model.base_model"))


@check("model.files", needs=["config.recipe"])
def files(facts: Facts) -> Finding:
    from gpuready.model.consistency import require_trainable

    try:
        model = facts.model
        require_trainable(model.config, model.weights.shapes)
    except ModelError as error:
        return _finding(facts, error)
    download = f", {size(model.bytes_to_download)} to download" if model.bytes_to_download else ""
    if model.weights.shapes:
        return passed(f"{model.name}: {model.weights.parameters / 1e6:,.0f}M parameters{download}")
    if not model.weights.file_sizes:
        return failed(
            "model.unavailable", f"{model.name} has no PyTorch weights", "name another model"
        )
    torch = facts.environment.torch if isinstance(facts.target_or_error, Target) else None
    if torch and torch.version.release < (2, 6):
        detail = f"{model.name} has only pickled weights, which need torch 2.6; this is {torch}"
        return failed("model.unavailable", detail, facts.command("fix-torch", "--torch", ">=2.6"))
    return passed(f"{model.name}: pickled weights{download}")


@check("model.context", needs=["model.files"])
def context(facts: Facts) -> Finding:
    config, wanted = facts.model.config, facts.recipe.model.max_seq_length
    limit = next((config[key] for key in _CONTEXT_KEYS if isinstance(config.get(key), int)), None)
    if limit is None:
        return passed("the model states no limit")
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if scaling.get("rope_type", scaling.get("type")) in ("yarn", "dynamic"):
        limit = max(
            limit,
            int(scaling.get("factor", 1) * scaling.get("original_max_position_embeddings", limit)),
        )
    if wanted > limit:
        detail = f"max_seq_length is {wanted:,}, and the model's context is {limit:,}"
        return failed(
            "model.context-exceeded",
            detail,
            f"set it to {limit} or less",
            facts.recipe_place("model.max_seq_length"),
        )
    return passed(f"{wanted:,} of {limit:,} tokens")


@check("model.targets", needs=["model.files"])
def targets(facts: Facts) -> Iterable[Finding]:
    from gpuready.model.layers import adaptable, adapter_parameters, targeted

    lora, shapes = facts.recipe.lora, facts.model.weights.shapes
    where = facts.recipe_place("lora.target_modules")
    if not shapes:
        return [skipped("pickled weights do not show their layers")]
    try:
        found = targeted(lora, shapes)
    except re.error as error:
        detail = f"a lone target is a regular expression, and this one is broken: {error}"
        return [
            failed("model.unknown-target", detail, "write a list, such as [q_proj, v_proj]", where)
        ]
    names = sorted({name.rpartition(".")[2] for name in adaptable(shapes)})

    def remedy(target: str) -> str:
        as_list = isinstance(lora.target_modules, str) and target.split(",")[0] in names
        return (
            f"write it as a list, [{target}]"
            if as_list
            else suggest(target, [*names, "all-linear"])
        )

    layers = len({name for matched in found.values() for name in matched})
    return [
        failed(
            "model.unknown-target",
            f"{target} matches no layer that LoRA can adapt",
            remedy(target),
            where,
        )
        for target, matched in found.items()
        if not matched
    ] or [
        passed(
            f"{plural(layers, 'layer')},"
            f" {adapter_parameters(lora, shapes) / 1e6:.2f}M trained parameters"
        )
    ]


@check("model.tokenizer", needs=["model.files"])
def tokenizer(facts: Facts) -> Finding:
    from gpuready.model.layers import embedding_shape

    try:
        largest = facts.tokenizer.largest_id
    except ModelError as error:
        return _finding(facts, error)
    stated, embedding = (
        facts.model.config.get("vocab_size"),
        embedding_shape(facts.model.weights.shapes),
    )
    fix = "use the tokenizer and config.json that came with these weights"
    if stated and embedding and stated != embedding[0]:
        detail = (
            f"config.json has vocab_size {stated:,}; the embedding has {embedding[0]:,} rows and"
            f" the tokenizer {largest + 1:,} tokens"
        )
        return failed("model.vocab-mismatch", detail, fix)
    if not stated or largest < stated:
        return passed(f"{largest + 1:,} tokens, all within the embedding")
    # Some models ship a spare added token, for images say, that harms only data which uses it.
    added = facts.tokenizer.backend.get_added_tokens_decoder()
    needed = {facts.tokenizer.id_of(role) for role in ("bos_token", "eos_token", "pad_token")}
    spare = all(number in added and number not in needed for number in range(stated, largest + 1))
    detail = f"the tokenizer has {largest + 1:,} tokens, and the embedding {stated:,} rows"
    return (warned if spare else failed)("model.vocab-mismatch", detail, fix)


@check("model.template", needs=["model.tokenizer"])
def template(facts: Facts) -> Finding:
    try:
        lines = facts.tokenizer.template.source.count("\n") + 1
    except ModelError as error:
        return _finding(facts, error)
    return passed(f"a chat template of {plural(lines, 'line')}")
