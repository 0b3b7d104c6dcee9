"""Can the base model be had, and does the run suit it? No weights are downloaded."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpuready.base.console import size
from gpuready.base.errors import UserError
from gpuready.checks.framework import check
from gpuready.facts.commands import Commands
from gpuready.findings import Finding, failed, left_out, passed, skipped, warned
from gpuready.model.consistency import require_whole
from gpuready.model.errors import NotCached
from gpuready.model.layers import embedding_shape
from gpuready.plan.edits import instead_of_fp16
from gpuready.plan.precision import overflows_fp16
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers.trainer import Trainer

if TYPE_CHECKING:
    from gpuready.model.files import ModelFiles

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def _finding(plan: RunPlan, error: UserError) -> Finding:
    if isinstance(error, NotCached):
        return left_out(f"{error.message}, and --quick uses no network")
    if error.code is None:  # nothing is known against the model
        return skipped(error.message, error.fix)
    return failed(error.code, error.message, error.fix, plan.base_model.where)


@check("model.files", title="The base model is available and whole")
def files(plan: RunPlan, trainer: Trainer, commands: Commands) -> Finding:
    try:
        model = trainer.model
        require_whole(model.config, model.weights.shapes, needs_head=not plan.scores_rows)
    except UserError as error:
        return _finding(plan, error)
    download = f", {size(model.bytes_to_download)} to download" if model.bytes_to_download else ""
    count = f"{model.weights.parameters / 1e6:,.0f}M parameters"
    if model.weights.shapes and not model.weights.pickled:
        return passed(f"{model.name}: {count}{download}", gist=f"{count}{download}")
    if not model.weights.file_sizes and not model.commit:  # which --for-gpu allows
        detail = f"{model.name} has no weights, so it is judged from its config.json"
        fix = "put the weights in that folder on the machine that trains"
        return warned("model.damaged", detail, fix, plan.base_model.where)
    if not model.weights.file_sizes:
        return failed(
            "model.unavailable", f"{model.name} has no PyTorch weights", "name another model"
        )
    torch = environment.torch if (environment := trainer.environment()) else None
    if torch and torch.version.release < (2, 6):
        detail = f"{model.name} has only pickled weights, which need torch 2.6; this is {torch}"
        return failed("model.unavailable", detail, commands.ours("fix-torch", "--torch", ">=2.6"))
    described = f"{count}, pickled" if model.weights.shapes else "pickled weights"
    return passed(f"{model.name}: {described}{download}", gist=f"{described}{download}")


@check(
    "model.precision",
    title="The model can train in this precision",
    after=["config.gpu"],
)
def precision(plan: RunPlan, model: ModelFiles) -> Finding:
    family, compute = overflows_fp16(model.config), plan.quantization.compute_dtype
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
)
def context(plan: RunPlan, model: ModelFiles) -> Finding:
    config, setting = model.config, plan.max_seq_length
    wanted = setting.value
    limit = next((config[key] for key in _CONTEXT_KEYS if isinstance(config.get(key), int)), None)
    if limit is None:
        return passed("the model states no limit")
    if wanted is None:
        return skipped(f"{setting.key} sets no limit, and the model's context is {limit:,}")
    if plan.extends_context and wanted > limit:
        return skipped(f"the config extends the model's context of {limit:,}")
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if scaling.get("rope_type", scaling.get("type")) in ("yarn", "dynamic"):
        limit = max(
            limit,
            int(scaling.get("factor", 1) * scaling.get("original_max_position_embeddings", limit)),
        )
    if wanted > limit:
        detail = f"{setting.key} is {wanted:,}, and the model's context is {limit:,}"
        # Rotary positions go on past it, and tuning is how a context is made longer.
        rotary = any(key.startswith(("rope_", "rotary_")) for key in config)
        report = warned if rotary else failed
        return report("model.context-exceeded", detail, f"set it to {limit} or less", setting.where)
    return passed(f"{wanted:,} of {limit:,} tokens")


@check("model.tokenizer", title="The tokenizer matches the embedding")
def vocabulary(plan: RunPlan, model: ModelFiles, trainer: Trainer) -> Finding:
    try:
        largest = (tokenizer := trainer.tokenizer).largest_id
    except UserError as error:
        return _finding(plan, error)
    stated, embedding = (
        model.config.get("vocab_size"),
        embedding_shape(model.weights.shapes),
    )
    fix = "use the tokenizer and config.json that came with these weights"
    is_packed = "quantization_config" in model.config
    if stated and embedding and stated != embedding[0] and not is_packed:
        detail = (
            f"config.json has vocab_size {stated:,}; the embedding has {embedding[0]:,} rows and"
            f" the tokenizer {largest + 1:,} tokens"
        )
        return failed("model.vocab-mismatch", detail, fix)
    if not stated or largest < stated:
        return passed(f"{largest + 1:,} tokens, all within the embedding")
    if (rows := max(tokenizer.trained_ids, default=0) + 1) > largest:
        if "vocab_size_per_layer_input" in model.config:
            detail = "this model has an embedding in each layer, which cannot be given new rows"
            fix = "in model.special_tokens, name only tokens that the tokenizer has already"
            return failed("model.vocab-mismatch", detail, fix)
        return passed(f"{rows:,} tokens, for which the embedding grows from {stated:,} rows")
    # Some models ship a spare added token, for images say, that harms only data which uses it.
    added = tokenizer.backend.get_added_tokens_decoder()
    needed = {tokenizer.id_of(role) for role in ("bos_token", "eos_token", "pad_token")}
    spare = all(number in added and number not in needed for number in range(stated, largest + 1))
    detail = f"the tokenizer has {largest + 1:,} tokens, and the embedding {stated:,} rows"
    return (warned if spare else failed)("model.vocab-mismatch", detail, fix)


@check("model.settings", title="The settings suit this model", needs=["model.tokenizer"])
def suits_model(plan: RunPlan, trainer: Trainer) -> Iterable[Finding]:
    return list(trainer.model_faults(plan)) or [
        passed(f"none is known that {trainer.title} refuses for it")
    ]
