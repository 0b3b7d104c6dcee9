"""The adapter that `evaluate` and `export` take: the one named, or else what the run made."""

from __future__ import annotations

from pathlib import Path

from gpuready.base.commands import short_path
from gpuready.base.console import say
from gpuready.base.errors import UserError
from gpuready.facts import Facts
from gpuready.plan.checkpoints import newest_whole
from gpuready.plan.folder import RunFolder


def choose_adapter(facts: Facts, named: str | Path | None, *, or_base: bool = False) -> Path | None:
    """With `or_base`, None where a recipe has trained nothing yet."""
    project = facts.project
    if named:
        folder = Path(named).expanduser().absolute()
        return _within(folder) or folder  # which `Adapter.checked` then explains
    if project.other_config:
        folder = facts.plan.output_dir.value
        if found := _within(folder):
            return found
        if facts.plan.adapter == "full":
            fix = f"`{project.command('export', '--model', short_path(folder))}` converts it"
            raise UserError("this run trains every weight, and makes no adapter", fix)
        can_resume = False
    else:
        run = RunFolder(folder := project.resolve(project.require_recipe().training.output_dir))
        if run.adapter.exists():
            return run.adapter
        if not (can_resume := bool(run.unfinished_step())) and or_base:
            return None
    flags: tuple[str, ...] = ("--resume",) if can_resume else ()
    flags += ("--device", "cpu") if facts.options.device == "cpu" and not or_base else ()
    flags += ("--python", facts.options.python) if facts.options.python else ()
    raise UserError(
        f"there is no adapter in {short_path(folder)}",
        f"run `{project.command('train', *flags)}`, or name one with --adapter",
    )


def _weights(folder: Path) -> Path | None:
    return next(folder.glob("adapter_model.*"), None)


def _within(folder: Path) -> Path | None:
    """A run's result, or else its newest whole checkpoint."""
    run, own, whole = RunFolder(folder), _weights(folder), newest_whole(folder)
    if not own and _weights(run.adapter):
        return run.adapter
    newest = whole[0] if whole else run.checkpoints.get(max(run.checkpoints, default=0))
    if not (newest and (saved := _weights(newest))):
        return folder if own else None
    is_last = whole is not None and whole[1].global_step >= whole[1].max_steps
    # An earlier run's result stays in the folder until this run writes its own.
    if own and (is_last or own.stat().st_mtime >= saved.stat().st_mtime):
        return folder
    say(f"{'' if is_last else 'warning: that run has not finished. '}Using {short_path(newest)}.")
    return newest
