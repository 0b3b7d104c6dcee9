"""Tasks that look and change nothing."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gpuready.base.errors import UserError
from gpuready.project import Project
from gpuready.report.output import show_report, show_result
from gpuready.tasks import torchrun
from gpuready.tasks.common import ANY_CONFIG, choice, comma_list, task

if TYPE_CHECKING:
    from gpuready.facts import Options

PRICES = "A price list in the form of SkyPilot's catalog, skypilot for that one, or none."
_DEVICE = "What the run will use (default: cuda)."


@task(
    takes=ANY_CONFIG,
    remainder="command",
    uncontained="Rehearse a command even where the system cannot keep it from writing elsewhere.",
    device=_DEVICE,
    quick="Import no torch and use no network. The recipe's guard and own checks still run.",
    only="Only these families or checks, such as gpu,driver,torch or data.length.",
    ignore="Finding codes that are shown but do not block, such as data.duplicates.",
    strict="Let warnings block too.",
    for_gpu="Judge the run for a card that is not here, such as '4x RTX 4090'.",
    price="Dollars an hour for all that the run uses, such as 0.69, to estimate its cost.",
    prices=PRICES,
    **torchrun.HELP,
)
def preflight(
    project: Project,
    python: str | None = None,
    device: str = "cuda",
    quick: bool = False,
    only: str | None = None,
    ignore: str | None = None,
    strict: bool = False,
    for_gpu: str | None = None,
    json: bool = False,
    markdown: bool = False,
    junit: str | None = None,
    price: str | None = None,
    prices: str | None = None,
    verbose: bool = False,
    uncontained: bool = False,
    **cluster: str | None,
) -> int:
    """Will this run work here? If not, the reason and its remedy.

    The run is a config, or after -- a script, a launcher or a notebook.
    Exits 0 if it will, 1 if not, 2 if the GPU is unusable, and 3 if unproven.
    """
    from gpuready.facts import Facts

    options = read_options(
        python=python,
        device=device,
        quick=quick,
        only=only,
        ignore=ignore,
        strict=strict,
        for_gpu=for_gpu,
        price=price,
        prices=prices,
        cluster=cluster,
        uncontained=uncontained,
    )
    facts = Facts(project, options)
    facts.start_asking()
    from gpuready.checks.preflight import run_preflight  # while the answers come

    report = run_preflight(facts)
    if not for_gpu and (seconds := (report.extra.get("estimate") or {}).get("step_seconds")):
        from gpuready.diagnosis import estimates

        estimates.remember(project, seconds)
    return show_report(report, json=json, markdown=markdown, junit=junit, verbose=verbose)


def read_options(
    *,
    python: str | None,
    device: str,
    quick: bool,
    only: str | None,
    ignore: str | None,
    strict: bool,
    for_gpu: str | None,
    price: str | None,
    cluster: Mapping[str, str | None],
    prices: str | None = None,
    uncontained: bool,
    prefer_own_python: bool = False,
) -> Options:
    """The preflight's flags, read in one way for the task and for `gpuready.preflight`."""
    from gpuready.catalog.cards import find_card, split_count
    from gpuready.facts import Options

    device = choice("device", device, ("cuda", "cpu"))
    count, card = split_count(for_gpu or "")
    return Options(
        python=python,
        device="cpu" if for_gpu else device,
        for_gpu=find_card(card) if for_gpu else None,
        gpu_count=count,
        cluster=torchrun.read_cluster(cluster),
        quick=quick,
        only=comma_list(only),
        ignore=comma_list(ignore),
        strict=strict,
        price=None if price is None else _dollars(price),
        prices=prices,
        uncontained=uncontained,
        prefer_own_python=prefer_own_python,
    )


def _dollars(price: str) -> float:
    if not re.fullmatch(r"\$?([0-9]{1,6}(\.[0-9]*)?|\.[0-9]+)", price):
        raise UserError(f"--price cannot be {price!r:.80}", "give dollars an hour, such as 0.69")
    return float(price.removeprefix("$"))


@task(
    positional=["code"],
    code="A finding's code or family, such as torch.arch or torch, or an error's text in quotes.",
)
def explain(code: str, project: Project | None = None, json: bool = False) -> int:
    """Say what a finding code or a pasted error means, and what to do."""
    from gpuready.base.suggestions import suggest
    from gpuready.findings.codes import CODES
    from gpuready.findings.explain import describe

    found = {name: entry for name, entry in CODES.items() if code in (name, name.partition(".")[0])}
    if found:
        fields = {"codes": [{"code": name, **entry._asdict()} for name, entry in found.items()]}
        text = "\n\n".join(describe(name, entry) for name, entry in found.items())
        show_result(text, fields, json=json)
        return 0
    from gpuready.diagnosis import report

    context = report.Context(project, here=False)
    if pasted := report.diagnose_text(code, context):
        return show_report(pasted, json=json)
    if len(code.split()) > 1:
        fix = "paste the whole error, or give its log to `gpuready diagnose`"
        raise UserError("that is neither a finding code nor an error that we know", fix)
    raise UserError(f"{code:.80} is not a finding code", suggest(code, CODES))


TASKS = (preflight, explain)
