"""Whether what `setup` installed works. The preflight proves the rest."""

from __future__ import annotations

from dataclasses import replace

from gpuready.base import process, system
from gpuready.base.errors import EXIT_BLOCKED, EXIT_GPU, UserError
from gpuready.checks.preflight import first_fault
from gpuready.facts import Facts
from gpuready.findings import Finding, failed
from gpuready.project import Project
from gpuready.repair.plan import WRONG_BUILD, WRONG_PARTS
from gpuready.repair.requirements import unmet

_STACK = ("stack.installed", "stack.versions")
_IMPORT_SECONDS = 600
_BY_HAND = "install torch and the trainer as their manuals say, and name that Python with --python"


def verify(before: Facts, module: str | None) -> Finding | None:
    """The files must suit the GPU, and `module` must import, or else our stack must train."""
    project, options = before.project, before.options
    bare = Project(project.root)
    if module:
        return first_fault(Facts(bare, options)) or _import_fault(before, module)
    facts = Facts(project, options)
    is_recipe = not (project.other_config or project.words)
    if not is_recipe or unmet(plan.needs if (plan := facts.reading.plan) else (), facts):
        project = bare  # `setup` names what is lacking when it ends
    static = replace(options, only=options.only + _STACK)
    proof = replace(options, only=("stack.works",), device="cpu", quick=False)
    return first_fault(Facts(project, static)) or first_fault(Facts(project, proof))


def rolled_back(fault: Finding, facts: Facts) -> UserError:
    fix = fault.fix
    if fault.id == "torch.import":
        windows = ", or install Microsoft's Visual C++ Redistributable"
        fix = "installing again would not help: try another Python"
        fix += windows if system.is_windows() else ""
    elif fault.code in WRONG_BUILD + WRONG_PARTS:
        fix = _BY_HAND  # the fault's own remedy would repair packages that are gone again
    return UserError(
        f"the packages did not work once installed, so they were taken out: {fault.detail}",
        fix,
        EXIT_GPU if facts.on_gpu and fault.family != "stack" else EXIT_BLOCKED,
    )


def _import_fault(facts: Facts, module: str) -> Finding | None:
    command = [str(facts.interpreter.executable), "-c", f"import {module}"]
    quiet = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "PYTHONSAFEPATH": "1"}
    if (done := process.run(command, env=quiet, timeout=_IMPORT_SECONDS)).ok:
        return None
    detail = f"importing {module} {done.ending}: {done.tail():.300}"
    return replace(failed("stack.incompatible", detail, _BY_HAND), id="stack.works")
