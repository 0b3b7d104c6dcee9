"""GRPO's batches, which must hold whole groups of completions."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gpuready.findings import Finding
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers.config_file import ConfigFile, Count


def group_faults(
    file: ConfigFile, plan: RunPlan, section: str, processes: int | None
) -> Iterator[Finding]:
    """`processes` is None while the number of GPUs is unknown."""
    group = file.get(f"{section}num_generations", Count, 8)
    if group.value < 2:
        detail = f"{group.key} is 1, and GRPO compares a prompt's completions"
        yield file.fault(group.key, detail, "set it to 2 or more")
        return
    given = file.get(f"{section}generation_batch_size", Count, None)
    steps = file.get(f"{section}steps_per_generation", Count, 0)
    steps = steps if steps.value else plan.gradient_accumulation_steps
    if given.value:
        if given.value % group.value:
            detail = (
                f"{given.key} is {given.value}, which {group.key} {group.value} does not divide"
            )
            yield file.fault(given.key, detail, f"make it a multiple of {group.value}")
    elif processes and (each_step := plan.batch_size.value * processes) * steps.value % group.value:
        unit = group.value // math.gcd(group.value, each_step)
        detail = (
            f"a generation batch has {each_step * steps.value} completions, which {group.key}"
            f" {group.value} does not divide"
        )
        fix = f"set {steps.key}: {math.ceil(steps.value / unit) * unit}"
        yield file.fault(group.key, detail, fix)
