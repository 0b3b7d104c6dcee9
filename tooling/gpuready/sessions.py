"""The nox sessions. They share the one virtualenv that has torch, and make none of their own."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nox
from invoke.exceptions import ParseError
from invoke.parser.parser import Parser

from gpuready.base import system
from gpuready.base.errors import EXIT_INTERRUPTED, UserError
from gpuready.base.files import atomic_write, discard_report
from gpuready.project import Project
from gpuready.report.output import exit_code_of, show_report
from gpuready.tasks import collection
from gpuready.tasks.gpu_check import hardware_report
from gpuready.workflow.run_nox import report_file

if TYPE_CHECKING:
    from gpuready.findings import Report


def register() -> None:
    """Add our sessions to the noxfile that calls this. None runs unless it is named."""
    for function in (cpu_regression, cuda_regression, hardware):
        nox.session(venv_backend="none", default=False)(function)


def cpu_regression(session: nox.Session) -> None:
    """Is the engine right, and still fast, on the CPU? Takes the flags of `invoke regress`."""
    _run(session, "regress", partial(_regress, "cpu"))


def cuda_regression(session: nox.Session) -> None:
    """Is the engine right, and still fast, on the GPU? Skipped where there is none."""
    _run(session, "regress", partial(_regress, "cuda"))


def hardware(session: nox.Session) -> None:
    """Does all of gpuready work on this GPU? Takes the flags of `invoke hardware`."""
    _run(session, "hardware", _hardware)


def _run(session: nox.Session, task: str, work: Callable[[dict[str, Any]], Report]) -> None:
    # nox lets every library log at every level.
    logging.getLogger("nox").setLevel(logging.getLogger("nox").getEffectiveLevel())
    logging.getLogger().setLevel(logging.WARNING)
    reports: list[Report] = []

    def attempt() -> None:
        system.require(system.LINUX, session.name)
        reports.append(work(_parse(task, session.posargs)))

    with session.chdir(session.invoked_from):
        code = exit_code_of(attempt)
    if code == EXIT_INTERRUPTED:
        raise KeyboardInterrupt
    if code or reports[0].exit_code:
        session.error(reports[0].summary if reports else "it could not run")
    if reports[0].verdict != "passed":
        session.skip(reports[0].summary)


def _parse(name: str, arguments: list[str]) -> dict[str, Any]:
    try:
        (task,) = parsed = Parser(collection().to_contexts()).parse_argv([name, *arguments])
    except (ParseError, ValueError) as error:
        raise UserError(str(error), f"see `invoke {name} --help` for the flags") from error
    if parsed.remainder:
        raise UserError(f"{name} takes no words after a second --: {parsed.remainder}", "remove it")
    if name == "regress" and task.args["backend"].got_value:
        raise UserError(
            "the session's name chooses the back end, not --backend",
            "run `nox -s cpu_regression` or `nox -s cuda_regression`",
        )
    return dict(task.as_kwargs)


def _hardware(flags: dict[str, Any]) -> Report:
    as_json = flags.pop("json")
    report = hardware_report(Project.find(flags.pop("config")), **flags)
    show_report(report, json=as_json)
    return report


def _regress(backend: str, flags: dict[str, Any]) -> Report:
    from gpuready.machine.target import choose_target
    from gpuready.regression.session import regress
    from gpuready.repair.setup import set_up

    project = Project.find(flags.pop("config"), overrides=flags.pop("set"))
    as_json, junit, page = flags.pop("json"), flags.pop("junit"), flags.pop("html")
    discard_report(junit)
    if backend == "cpu" and not flags["python"] and not flags["engine"]:
        try:
            choose_target(project)
        except UserError:  # PyTorch is the oracle, so a first run sets it up
            set_up(project, device="auto")
    flags |= {"backend": backend, "page": Path(page) if page else None}
    report = regress(project, **flags)
    show_report(report, json=as_json, junit=junit)
    atomic_write(report_file(project, backend), json.dumps(report.to_json(), default=str))
    return report
