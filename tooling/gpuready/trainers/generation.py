"""GRPO's generation, whose batches must hold whole groups of completions."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gpuready.findings import Finding
from gpuready.plan.run_plan import Generation, RunPlan
from gpuready.trainers.config_file import Amount, ConfigFile, Count


def read(file: ConfigFile, section: str, batch: int, processes: int, mode: str) -> Generation:
    """`mode` is the trainer's default for vLLM."""
    whole = file.get(f"{section}generation_batch_size", Count, 0).value // processes
    batches = file.get(f"{section}steps_per_generation", Count, 0).value
    is_server = file.get(f"{section}vllm_mode", str, mode).value == "server"
    uses_vllm = file.flag(f"{section}use_vllm").value
    return Generation(
        completions=file.get(f"{section}num_generations", Count, 8),
        max_new_tokens=file.get(f"{section}max_completion_length", Count, 512),
        rows=whole or batches * batch or None,
        vllm=("server" if is_server else "colocate") if uses_vllm else None,
        vllm_share=file.get(
            "vllm.gpu_memory_utilization" if section else "vllm_gpu_memory_utilization", Amount, 0.3
        ),
        vllm_sleeps=file.flag(f"{section}vllm_enable_sleep_mode").value,
    )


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
