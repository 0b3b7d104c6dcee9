"""Tasks that train and export."""

from __future__ import annotations

from pathlib import Path

from gpuready.base import console, system
from gpuready.base.system import POSIX
from gpuready.project import Project
from gpuready.report.output import show_report, show_result
from gpuready.tasks import torchrun
from gpuready.tasks.common import ANY_CONFIG, OVERRIDES, choice, comma_list, task, whole_number

CHAT_TEMPLATE_HELP = (
    "For an adapter whose prompt format is unknown: base, recipe, chatml, llama3, zephyr, a Jinja"
    " file or a tokenizer's folder."
)


@task(
    takes=ANY_CONFIG,
    needs=POSIX,
    device="What to train on (default: cuda).",
    max_steps="Stop after this many optimizer steps, whatever the recipe's epochs.",
    resume="Go on from the newest checkpoint.",
    ignore="Finding codes that the preflight shows but does not block on.",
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
    **cluster: str | None,
) -> int:
    """Fine-tune with LoRA or QLoRA, after a passing preflight."""
    from gpuready.checks.preflight import run_preflight
    from gpuready.facts import Facts, Options
    from gpuready.report.terminal import describe
    from gpuready.training import train as training
    from gpuready.workflow.start import judged_run, require_our_trainer

    options = Options(
        python=python,
        device=choice("device", device, ("cuda", "cpu")),
        ignore=comma_list(ignore),
        cluster=torchrun.read_cluster(cluster),
        max_steps=whole_number("max-steps", max_steps) if max_steps else None,
        resume=resume,
        estimates_time=False,
    )
    facts = Facts(project, options)
    require_our_trainer(facts)
    system.outlive_terminal()
    console.say(f"Plan: {facts.plan.describe()}.\nRunning the preflight...")
    report = run_preflight(facts)
    if report.stops_run:
        return show_report(report, json=json, verbose=False)
    for finding in report.checks:
        if finding.code:
            console.say(f"warning: {describe(finding)}")
    console.say(f"Preflight: {report.verdict}: {report.summary}")
    result = training.train(judged_run(facts, report.checks), resume=resume)
    show_result(result.describe(), result.summary, json=json)
    return result.exit_code


@task(
    takes=OVERRIDES,
    model="The base model, as a Hub name or a folder (default: the adapter's, or the recipe's).",
    adapter="The adapter to merge in. Without it, the base model is exported.",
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
    from gpuready.training import export as exporting
    from gpuready.training.tuned import open_tuned

    quant = choice("quant", quant or default_quant(project), QUANTS)
    folder = Path(adapter).expanduser().absolute() if adapter else None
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
