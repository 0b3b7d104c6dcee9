"""Tasks that train and export."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from gpuready.base import console, system
from gpuready.base.system import POSIX
from gpuready.project import Project
from gpuready.report.output import show_report, show_result
from gpuready.tasks import limits, torchrun
from gpuready.tasks.common import (
    ANY_CONFIG,
    choice,
    comma_list,
    task,
    whole_number,
)

CHAT_TEMPLATE_HELP = (
    "For an adapter whose prompt format is unknown: base, recipe, chatml, llama3, zephyr, a Jinja"
    " file or a tokenizer's folder."
)


@task(
    takes=ANY_CONFIG,
    remainder="command",
    needs=POSIX,
    device="What to train on (default: cuda).",
    max_steps="Stop after this many optimizer steps, whatever the config's epochs.",
    resume="Go on from the newest whole checkpoint, if there is one.",
    ignore="Finding codes that the preflight shows but does not block on.",
    keep_going=limits.KEEP_GOING,
    uncontained="Rehearse a command even where the system cannot keep it from writing elsewhere.",
    **limits.HELP,
    **torchrun.HELP,
)
def train(
    project: Project,
    python: str | None = None,
    device: str = "cuda",
    max_steps: str | None = None,
    resume: bool = False,
    ignore: str | None = None,
    json: bool = False,
    keep_going: bool = False,
    uncontained: bool = False,
    **given: str | None,
) -> int:
    """Fine-tune with any trainer or script, after a passing preflight."""
    from gpuready.checks.preflight import run_preflight
    from gpuready.facts import Facts, Options
    from gpuready.report.terminal import describe
    from gpuready.training import train as training
    from gpuready.workflow import start

    policy = limits.read_policy(given, keep_going)
    steps = whole_number("max-steps", max_steps) if max_steps else None
    if steps and project.other_config:  # which every trainer spells alike
        project, steps = (
            replace(project, overrides=(*project.overrides, f"max_steps={steps}")),
            None,
        )
    is_watched = bool(policy.flags or project.words or project.other_config)
    options = Options(
        python=python,
        device=choice("device", device, ("cuda", "cpu")),
        ignore=comma_list(ignore),
        cluster=torchrun.read_cluster({k: v for k, v in given.items() if k in torchrun.HELP}),
        max_steps=steps,
        resume=resume,
        estimates_time=is_watched,
        uncontained=uncontained,
    )
    facts = Facts(project, options)
    start.require_startable(facts)
    system.outlive_terminal()
    plan = "" if project.words else f"Plan: {facts.plan.describe()}.\n"
    console.say(f"{plan}Running the preflight...")
    report = run_preflight(facts)
    if start.has_finished(facts, report):
        fields = {"finished": True, "plan": report.extra["plan"]}
        show_result("That run has already finished.", fields, json=json)
        return 0
    if report.stops_run:
        return show_report(report, json=json, verbose=False)
    for finding in report.checks:
        if finding.code and not (project.other_config and finding.code == "run.starts-again"):
            console.say(f"warning: {describe(finding)}")
    console.say(f"Preflight: {report.verdict}: {report.summary}")
    if is_watched:
        code = start.start_watched(facts, report, policy, json=json)
        if not code and project.other_config and facts.plan.lora:
            cpu = () if facts.on_gpu else ("--device", "cpu")
            console.say(f"Next: {facts.commands.ours('evaluate', *cpu)}")
        return code
    result = training.train(start.judged_run(facts, report.checks), resume=resume)
    show_result(result.describe(), result.summary, json=json)
    return result.exit_code


@task(
    takes=ANY_CONFIG,
    model="The base model, as a Hub name or a folder. Without --adapter, it alone is exported.",
    adapter="An adapter, a checkpoint or an output folder (default: what `train` made).",
    quant="The GGUF file's type: f32, f16, bf16, q8_0 or q4_0 (default: engine.quant).",
    out="The folder to write, or a .gguf file with the folder beside it.",
    dtype="The merged weights' type: float32, float16 or bfloat16 (default: the base model's).",
    chat_template=CHAT_TEMPLATE_HELP,
)
def export(
    project: Project,
    python: str | None = None,
    model: str | None = None,
    adapter: str | None = None,
    quant: str | None = None,
    out: str | None = None,
    json: bool = False,
    dtype: str | None = None,
    chat_template: str | None = None,
) -> None:
    """Merge an adapter into its model, as safetensors and GGUF."""
    from gpuready.engine.convert import QUANTS
    from gpuready.engine.models import default_quant
    from gpuready.facts import Facts, Options
    from gpuready.training import export as exporting
    from gpuready.training.tuned import open_tuned
    from gpuready.training.which_adapter import choose_adapter

    quant = choice("quant", quant or default_quant(project), QUANTS)
    facts = Facts(project, Options(python=python, device="cpu"))
    folder = None if model and not adapter else choose_adapter(facts, adapter, or_base=True)
    python = str(facts.interpreter.executable) if folder and project.other_config else python
    result = exporting.export(
        project,
        open_tuned(project, folder, model=model, chat_template=chat_template, python=python),
        quant=quant,
        out=Path(out).expanduser().absolute() if out else None,
        python=python,
        dtype=choice("dtype", dtype, exporting.DTYPES) if dtype else None,
    )
    step = result.next_command(project)
    text = result.describe() + (f"\nNext: {step}" if step else "")
    show_result(text, result.to_json(), json=json)


TASKS = (train, export)
