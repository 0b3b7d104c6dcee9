"""Do the layers that the adapter names exist?"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from gpuready.base.console import plural
from gpuready.base.suggestions import closest, suggest
from gpuready.checks.framework import check
from gpuready.findings import Finding, failed, not_applicable, passed, skipped, warned
from gpuready.model.layers import (
    ALL_LINEAR,
    Shapes,
    adaptable,
    is_quantized_on_loading,
    is_vocabulary_layer,
    matches,
    saved_whole,
    targeted,
)
from gpuready.plan.memory import trained_parameters
from gpuready.plan.run_plan import Lora, RunPlan, Setting

if TYPE_CHECKING:
    from gpuready.model.files import ModelFiles
    from gpuready.workers.messages.observer import Training

# Real names are no typos, even where a model has others like them, as Phi-3 has gate_up_proj.
_USUAL = (
    "q_proj", "k_proj", "v_proj", "o_proj", "out_proj", "qkv_proj", "gate_proj", "up_proj",
    "down_proj", "gate_up_proj", "dense", "embed_tokens", "lm_head",
)  # fmt: skip


@check("model.targets", title="Every LoRA target matches a layer")
def match(plan: RunPlan, model: ModelFiles) -> Iterable[Finding]:
    lora, shapes = plan.lora, model.weights.shapes
    if lora is None:
        return [not_applicable("the run has no LoRA adapter")]
    if not shapes:
        hidden = "pickled" if model.weights.file_sizes else "absent"
        return [skipped(f"{hidden} weights do not show their layers")]
    if "quantization_config" in model.config:
        shapes = {re.sub(r"\.(qweight|weight_packed)$", ".weight", n): s for n, s in shapes.items()}
    if not (wanted := lora.targets.value):
        return [skipped("peft will choose the layers")]
    try:
        found = targeted(wanted, shapes)
    except re.error as error:
        detail = f"a lone target is a regular expression, and this one is broken: {error}"
        fix = "write a list, such as [q_proj, v_proj]"
        return [failed("model.unknown-target", detail, fix, lora.targets.where)]
    renamed = "text_config" in model.config and isinstance(wanted, str)
    if renamed and not any(found.values()):
        return [skipped("a multimodal model's layers get other names on loading")]
    layers = len({name for matched in found.values() for name in matched})
    trained = trained_parameters(plan, shapes)
    return [
        *_unmatched(lora, found, adaptable(shapes)),
        *_unsaveable(plan, lora, shapes),
        *_token_conflict(lora, found, shapes),
    ] or [passed(f"{plural(layers, 'layer')}, {trained / 1e6:.2f}M trained parameters")]


@check(match.id, title=match.title)
def match_modules(plan: RunPlan, training: Training) -> Iterable[Finding]:
    """Against the model that the rehearsal built, to which the user's code may have added."""
    if (lora := plan.lora) is None:
        return [not_applicable("the run has no LoRA adapter")]
    modules = training["values"]["modules"]
    # peft itself refuses a pattern that matches nothing.
    listed = () if isinstance(lora.targets.value, str) else lora.targets.value
    found = {
        target: matches(re.sub(r"(?<![^.])\d+(?![^.])", "0", target), modules, is_pattern=False)
        for target in listed
    }
    saved = lora.modules_to_save
    unknown = [
        _not_saved(name, saved, {module.rpartition(".")[2] for module in modules})
        for name in (saved.value if saved else ())
        if saved and not any(module.endswith(name.rpartition(".")[2]) for module in modules)
    ]
    layers = [name for name, is_adaptable in modules.items() if is_adaptable]
    return [*_unmatched(lora, found, layers), *unknown] or [passed("each matches a layer")]


def _not_saved(name: str, setting: Setting[object], known: set[str]) -> Finding:
    detail = f"{name}, in {setting.key}, matches no module, so it would not be trained"
    report = failed if _is_typo(name, known) else warned
    return report("model.unknown-target", detail, suggest(name, sorted(known)), setting.where)


def _is_typo(name: str, known: Iterable[str]) -> bool:
    return name not in _USUAL and closest(name, known) is not None


def _unsaveable(plan: RunPlan, lora: Lora, shapes: Shapes) -> Iterator[Finding]:
    """peft passes over a name that matches nothing, and cannot train a quantized layer whole."""
    if plan.method == "reward" or not (setting := lora.modules_to_save):  # its head is added later
        return
    for name in setting.value:
        tensors = saved_whole(name, shapes)
        quantized = [t for t in tensors if t in shapes and is_quantized_on_loading(t, shapes[t])]
        if not tensors:
            known = {t.split(".")[-2] for t in shapes if "." in t} | {"lm_head"}
            yield _not_saved(name, setting, known)
        elif quantized and (bits := plan.quantization.bits.value):
            detail = (
                f"{name}, in {setting.key}, is loaded in {bits} bits, and cannot be trained whole"
            )
            fix = f"take it out of that list, or set {plan.edits.unquantized}"
            yield failed("config.bad-value", detail, fix, setting.where)


def _token_conflict(lora: Lora, found: dict[str, list[str]], shapes: Shapes) -> Iterator[Finding]:
    """peft trains single rows only of layers that it does not otherwise train."""
    if not lora.special_tokens or not lora.modules_to_save:
        return
    ends = {name for name in adaptable(shapes) if is_vocabulary_layer(name)}
    whole = ends & {
        t.removesuffix(".weight")
        for n in lora.modules_to_save.value
        for t in saved_whole(n, shapes)
    }
    if (whole and whole != ends) or ends.intersection(n for some in found.values() for n in some):
        names = " and ".join(sorted(name.rpartition(".")[2] for name in ends))
        yield failed(
            "config.bad-value",
            f"model.special_tokens trains rows of {names}, and the adapter has one of them too",
            f"take them out of {lora.targets.key}, and name both or neither in"
            f" {lora.modules_to_save.key}",
            lora.targets.where,
        )


def _unmatched(lora: Lora, found: dict[str, list[str]], layers: Iterable[str]) -> Iterator[Finding]:
    names = sorted({name.rpartition(".")[2] for name in layers})
    is_alone = isinstance(lora.targets.value, str)
    for target in (target for target, matched in found.items() if not matched):
        # peft passes over a name while another matches. People carry one list from model to model,
        # so only a likely typo is taken to spoil the run.
        report = failed
        if any(found.values()) and not _is_typo(target, names):
            if ALL_LINEAR in found:
                continue
            report = warned
        fix = suggest(target, [*names, lora.all_linear])
        if is_alone and target.split(",")[0] in names:
            fix = f"write it as a list, [{target}]"
        detail = f"{target} matches no layer that LoRA can adapt"
        yield report("model.unknown-target", detail, fix, lora.targets.where)
