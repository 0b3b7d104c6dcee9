"""Can the model learn to stop? A base model may never have trained its chat tokens."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping

from gpuready.data.scan import DataScan
from gpuready.findings import Finding, failed, left_out, skipped
from gpuready.model.embeddings import frozen_untrained_layers
from gpuready.model.files import ModelFiles
from gpuready.model.layers import Shapes, saved_whole, targeted
from gpuready.plan.run_plan import Lora, RunPlan


def untrained_end_tokens(
    data: DataScan,
    plan: RunPlan,
    model: ModelFiles,
    *,
    offline: bool,
    real: Mapping[int, str] | None = None,
) -> Iterator[Finding]:
    """`real` has the end tokens of the real batches, to judge in place of the scan's."""
    lora = plan.lora
    if not (lora and lora.modules_to_save and data.tokenizer) or data.rules.trains_embedding:
        return
    tokenizer, key = data.tokenizer.model, lora.modules_to_save.key
    trained = _trained_layers(lora, model.weights.shapes)
    scanned = {token for scan in data.training for token in scan.summary.end_tokens}
    ends = {token: data.tokenizer.decode([token]) for token in scanned} if real is None else real
    for token in sorted(ends.keys() - {*tokenizer.trained_ids}):
        text, is_own = ends[token], tokenizer.ends_turns_with(token)
        if model.weights.pickled or (offline and model.bytes_to_download):
            if not is_own:
                yield _unread(text, offline=not model.weights.pickled)
        elif layers := [
            *frozen_untrained_layers(model, tokenizer, token, trained, only_zero=is_own)
        ]:
            names = " and ".join(layers)
            ways = [*data.rules.ways_to_stop(text, tokenizer), f"add {names} to {key}"]
            yield failed(
                "data.no-eos",
                f"answers end in {text}, whose row in {names} was never trained and stays frozen,"
                " so the model cannot learn to stop",
                "; or ".join([*ways, "use the model's instruct variant"]),
                lora.modules_to_save.where,
            )


def _unread(token: str, *, offline: bool) -> Finding:
    if offline:
        return left_out(f"--quick uses no network, so the embedding of {token} was not read")
    reason = f"the weights are pickled, so the embedding of {token} was not read"
    return skipped(reason, "save the model as safetensors")


def _trained_layers(lora: Lora, shapes: Shapes) -> set[str]:
    saved = lora.modules_to_save.value if lora.modules_to_save else ()
    trained = {t.removesuffix(".weight") for name in saved for t in saved_whole(name, shapes)}
    with contextlib.suppress(re.error):  # which the check of the targets reports
        trained.update(*targeted(lora.targets.value, shapes).values())
    return trained
