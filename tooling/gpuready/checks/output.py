"""Can the run write its results without touching anything of the user's?"""

from __future__ import annotations

from gpuready.base import system
from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.checks.commands import command_for
from gpuready.checks.framework import check
from gpuready.facts import Facts
from gpuready.findings import Finding, failed, not_applicable, passed
from gpuready.plan.folder import RunFolder


@check(
    "host.output", title="The output folder holds nothing in the run's way", needs=["config.recipe"]
)
def usable(facts: Facts) -> Finding:
    setting = facts.plan.output_dir
    if facts.plan.hardware.is_elsewhere:
        return not_applicable("the run is for another machine")
    if system.is_windows():
        card = command_for(facts, "preflight", "--for-gpu", "RTX 4090")
        return failed("host.system", f"train needs Linux: {system.way_to_linux()}", card)
    try:
        RunFolder(setting.value).require_ours()
    except UserError as error:
        return failed("config.bad-value", error.message, error.fix, setting.where)
    return passed(f"results go to {short_path(setting.value)}")
