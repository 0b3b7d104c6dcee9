"""Can the base model be had, and does the recipe fit it? No weights are downloaded."""

from __future__ import annotations

from gpuready.base.console import plural, size
from gpuready.checks.commands import command_for
from gpuready.checks.framework import check
from gpuready.facts import Facts
from gpuready.findings import Finding, failed, not_applicable, passed, skipped, warned
from gpuready.machine.target import Target
from gpuready.model.consistency import is_bnb_4bit, require_trainable
from gpuready.model.errors import ModelError, NoFastTokenizer, NotCached
from gpuready.model.layers import embedding_shape
from gpuready.plan.edits import instead_of_fp16
from gpuready.plan.precision import overflows_fp16

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def _finding(facts: Facts, error: ModelError) -> Finding:
    if isinstance(error, NotCached):
        return skipped(f"{error.message}, and --quick uses no network")
    return failed(error.code, error.message, error.fix, facts.plan.base_model.where)


@check("model.files", title="The base model is available and whole", needs=["config.recipe"])
def files(facts: Facts) -> Finding:
    try:
        model = facts.model
        require_trainable(model.config, model.weights.shapes, by_us=facts.trainer is None)
    except ModelError as error:
        return _finding(facts, error)
    if (
        not facts.trainer
        and is_bnb_4bit(model.config)
        and not (bits := facts.plan.quantization.bits).value
    ):
        detail = f"{model.name} is saved in 4 bits, so it can be trained only with QLoRA"
        fix = f"set {bits.key} to true, or name the model that it was made from"
        return failed("model.unavailable", detail, fix, bits.where)
    download = f", {size(model.bytes_to_download)} to download" if model.bytes_to_download else ""
    count = f"{model.weights.parameters / 1e6:,.0f}M parameters"
    if model.weights.shapes and not model.weights.pickled:
        return passed(f"{model.name}: {count}{download}", gist=f"{count}{download}")
    if not model.weights.file_sizes:
        return failed(
            "model.unavailable", f"{model.name} has no PyTorch weights", "name another model"
        )
    torch = facts.environment.torch if isinstance(facts.target_or_error, Target) else None
    if torch and torch.version.release < (2, 6):
        detail = f"{model.name} has only pickled weights, which need torch 2.6; this is {torch}"
        return failed(
            "model.unavailable", detail, command_for(facts, "fix-torch", "--torch", ">=2.6")
        )
    described = f"{count}, pickled" if model.weights.shapes else "pickled weights"
    return passed(f"{model.name}: {described}{download}", gist=f"{described}{download}")


@check(
    "model.precision",
    title="The model can train in this precision",
    needs=["model.files"],
    after=["config.gpu"],
)
def precision(facts: Facts) -> Finding:
    plan = facts.plan
    family, compute = overflows_fp16(facts.model.config), plan.quantization.compute_dtype
    overflow = f"{family}'s activations overflow fp16, so its loss would be NaN"
    if family and plan.precision.value == "float16":
        return failed(
            "config.unsupported-on-gpu", overflow, instead_of_fp16(plan), plan.precision.where
        )
    if family and plan.quantization.bits.value and compute.value == "float16":
        fix = f"set {compute.key}: {plan.precision.value}"
        return failed("config.unsupported-on-gpu", overflow, fix, compute.where)
    chosen = family and plan.gpus and plan.precision.value == "float32"
    return passed(plan.precision.value + (f", since {family} overflows fp16" if chosen else ""))


@check(
    "model.context",
    title="The sequence length is within the model's context",
    needs=["model.files"],
)
def context(facts: Facts) -> Finding:
    config, setting = facts.model.config, facts.plan.max_seq_length
    wanted = setting.value
    limit = next((config[key] for key in _CONTEXT_KEYS if isinstance(config.get(key), int)), None)
    if limit is None:
        return passed("the model states no limit")
    if wanted is None:
        return skipped(f"{setting.key} sets no limit, and the model's context is {limit:,}")
    if facts.plan.extends_context and wanted > limit:
        return skipped(f"the config extends the model's context of {limit:,}")
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if scaling.get("rope_type", scaling.get("type")) in ("yarn", "dynamic"):
        limit = max(
            limit,
            int(scaling.get("factor", 1) * scaling.get("original_max_position_embeddings", limit)),
        )
    if wanted > limit:
        detail = f"{setting.key} is {wanted:,}, and the model's context is {limit:,}"
        # Other trainers are also used to lengthen a context, which rotary positions allow.
        rotary = any(key.startswith(("rope_", "rotary_")) for key in config)
        report = warned if facts.trainer and rotary else failed
        return report("model.context-exceeded", detail, f"set it to {limit} or less", setting.where)
    return passed(f"{wanted:,} of {limit:,} tokens")


@check("model.tokenizer", title="The tokenizer matches the embedding", needs=["model.files"])
def tokenizer(facts: Facts) -> Finding:
    try:
        largest = facts.tokenizer.largest_id
    except ModelError as error:
        if facts.trainer and isinstance(error, NoFastTokenizer):
            return skipped("the model has no tokenizer.json, and we read no other kind")
        return _finding(facts, error)
    stated, embedding = (
        facts.model.config.get("vocab_size"),
        embedding_shape(facts.model.weights.shapes),
    )
    fix = "use the tokenizer and config.json that came with these weights"
    is_packed = "quantization_config" in facts.model.config
    if stated and embedding and stated != embedding[0] and not is_packed:
        detail = (
            f"config.json has vocab_size {stated:,}; the embedding has {embedding[0]:,} rows and"
            f" the tokenizer {largest + 1:,} tokens"
        )
        return failed("model.vocab-mismatch", detail, fix)
    if not stated or largest < stated:
        return passed(f"{largest + 1:,} tokens, all within the embedding")
    if (rows := max(facts.tokenizer.trained_ids, default=0) + 1) > largest:
        if "vocab_size_per_layer_input" in facts.model.config:
            detail = "this model has an embedding in each layer, which cannot be given new rows"
            fix = "in model.special_tokens, name only tokens that the tokenizer has already"
            return failed("model.vocab-mismatch", detail, fix)
        return passed(f"{rows:,} tokens, for which the embedding grows from {stated:,} rows")
    # Some models ship a spare added token, for images say, that harms only data which uses it.
    added = facts.tokenizer.backend.get_added_tokens_decoder()
    needed = {facts.tokenizer.id_of(role) for role in ("bos_token", "eos_token", "pad_token")}
    spare = all(number in added and number not in needed for number in range(stated, largest + 1))
    detail = f"the tokenizer has {largest + 1:,} tokens, and the embedding {stated:,} rows"
    return (warned if spare else failed)("model.vocab-mismatch", detail, fix)


@check("model.template", title="There is a chat template", needs=["model.tokenizer"])
def template(facts: Facts) -> Finding:
    try:
        lines = facts.tokenizer.template.source.count("\n") + 1
    except ModelError as error:
        if not facts.recipe.model.chat_template and facts.inputs.is_plain_text():
            return not_applicable("plain text needs no chat template")
        return _finding(facts, error)
    return passed(f"a chat template of {plural(lines, 'line')}")
