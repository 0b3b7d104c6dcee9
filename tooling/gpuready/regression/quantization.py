"""What an export loses to its quantization."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from gpuready.base.console import plural
from gpuready.engine.checkpoint import Floats
from gpuready.findings import Finding, failed, passed, warned
from gpuready.regression.compare import Limits, compare, log_softmax
from gpuready.regression.fixtures import Fixture

# In nats. Q8_0 stays far below this, and Q4_0 passes it on small models.
_NOTICEABLE_KL = 0.1


def judge(fixture: Fixture, found: Floats, unquantized: Floats) -> Finding:
    """`found` are the engine's logits from the export's file, and `unquantized` are PyTorch's."""
    cost = compare(fixture.quant, found, unquantized, Limits())
    finer = "bf16" if fixture.quant == "q8_0" else "q8_0" if fixture.quant == "q4_0" else "f32"
    remedy = f"export again with --quant {finer}"
    if cost.unusable:
        return failed("engine.wrong-logits", cost.unusable, remedy)
    text, losses = "our sample text, as there are no eval rows", ""
    if rows := fixture.eval_rows:
        text = f"{plural(len(rows.ids), 'eval row')} of up to {len(rows.ids[0]):,} tokens"
        if any(target is not None for target in rows.targets()):
            before, after = (_loss(logits, rows.targets()) for logits in (unquantized, found))
            losses = f", and the loss goes from {before:.3f} to {after:.3f}"
    detail = (
        f"on {text}, {fixture.quant} is {cost.kl:.2g} nats (KL) from the unquantized model:"
        f" {cost.agreement:.1%} of {cost.positions:,} top tokens are the same{losses}"
    )
    if cost.kl > _NOTICEABLE_KL:
        return warned("engine.lossy-quantization", detail, remedy)
    return passed(detail)


def _loss(logits: Floats, targets: Sequence[int | None]) -> float:
    return fmean(
        -log_softmax(row[None].astype(np.float64))[0, target]
        for row, target in zip(logits, targets, strict=True)
        if target is not None
    )
