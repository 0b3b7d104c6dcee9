"""What all tasks share: declaring one, and reading its flags."""

from __future__ import annotations

import contextlib
import functools
import inspect
import signal
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from inspect import Parameter
from typing import Any

from invoke.context import Context
from invoke.exceptions import Exit
from invoke.parser.argument import Argument
from invoke.tasks import Task

from gpuready.base import console, system
from gpuready.base.commands import FLAGS_OF
from gpuready.base.errors import EXIT_TERMINATED, UserError
from gpuready.base.files import discard_report
from gpuready.project import Project
from gpuready.report.output import exit_code_of
from gpuready.tasks import help as help_pages
from gpuready.tasks import words as plain_words

_SHARED_HELP = {
    "config": "The recipe, or another trainer's config (default: training/config.yaml).",
    "trainer": "Whose config it is: gpuready, axolotl, llamafactory or trl (default: recognised).",
    "method": "Where a TRL config does not say: sft, dpo, kto, orpo, grpo or reward.",
    "set": "Change a key of the config for this command, such as lora.r=8. May be repeated.",
    "json": "Print one JSON object on stdout, and all else on stderr.",
    "python": "The interpreter that has torch (default: chosen for you, and named in the output).",
    "verbose": "Show every check, and not only a line for each family.",
    "junit": "Also write the report to this file as JUnit XML.",
    "markdown": "Print the report as Markdown, with home folders and tokens removed.",
}
# What a task takes beside --config, to say how that file is read.
OVERRIDES = ("set",)
WHOSE_CONFIG = ("trainer", "method")
ANY_CONFIG = (*WHOSE_CONFIG, *OVERRIDES)

Body = Callable[..., int | None]


class _Task(Task[Body]):
    words: str | None = None  # the parameter that takes all the plain words
    remainder = ""  # what follows `--`, if that is the run

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        """Invoke uses the help up as it reads it."""
        kept = dict(self.help)
        try:
            flags = super().get_arguments(ignore_unknown_help)
        finally:
            self.help = kept
        for flag in flags:
            if value := help_pages.value_of(self.name.replace("_", "-"), flag):
                flag.help = f"{value}: {flag.help}"
                flag.kind = _text if flag.kind is str else flag.kind
        return flags + (plain_words.arguments_for(self.name, flags) if self.words else [])


def task(
    *,
    name: str | None = None,
    takes: Sequence[str] = (),
    positional: Sequence[str] = (),
    repeatable: Sequence[str] = (),
    words: str | None = None,
    remainder: str = "",
    needs: str = "",
    **help: str,
) -> Callable[[Body], Task[Body]]:
    """Make an Invoke task of a function that returns an exit code or raises UserError.

    A `project` parameter stands for --config and the flags in `takes`. If it is optional, there
    is a project only with --config.

    The other keywords are each flag's help. Give a numeric flag a string default and read it with
    `whole_number`, since Invoke answers a bad int with a traceback. A flag that has help and no
    parameter reaches the function through its `**`. The parameter named by `words` gets all
    that is no flag, and all that follows `--`. With a `remainder`, what follows `--` is
    the project's run. `needs` names the systems that it runs on.
    """

    def decorate(body: Body) -> Task[Body]:
        def run(flags: dict[str, Any]) -> int | None:
            for report in ("junit", "html"):
                discard_report(flags.get(report))
            is_last = not words and plain_words.is_last(called, made.get_arguments())
            if is_last and not remainder:
                plain_words.refuse_remainder(called)
            if needs:
                system.require(needs, called)
            if words and words not in flags:
                given = plain_words.take(flags)
                flags[words] = plain_words.with_remainder(made.name, given)
            if project := inspect.signature(body).parameters.get("project"):
                config, *reading = (flags.pop(flag, None) for flag in ("config", *ANY_CONFIG))
                if config or project.default is not None:
                    flags["project"] = Project.find(config, *reading)
                if remainder and is_last and (command := plain_words.with_remainder(called, [])):
                    if config:
                        both = "--config and a command after -- both name the run"
                        raise UserError(both, "give one of them")
                    flags["project"] = flags["project"].running(command)
            return body(**flags)

        called = name or body.__name__.replace("_", "-")
        declared = _flags_of(body, words, [*takes, *help])
        FLAGS_OF[called] = set(declared)

        @functools.wraps(body)
        def guarded(context: Context, *args: Any, **flags: Any) -> None:
            flags |= zip(declared, args, strict=False)
            # Invoke takes any word for a positional argument that is still missing.
            given = [*map(flags.get, positional), *plain_words.take(dict(flags))]
            if "--help" in given or "-h" in given:
                raise Exit(code=exit_code_of(lambda: print_help(called, made)))
            if context.config.run.dry:
                console.say(f"--dry: not running {called}")
                return
            with _tidy_termination():
                code = exit_code_of(lambda: run(flags), flags.get("json"))
            if code:
                raise Exit(code=code)

        shown = "".join(f"\n  {example}" for example in help_pages.examples(called))
        guarded.__doc__ = f"{inspect.getdoc(body)}\n\nExamples:{shown}"
        # Invoke makes a flag of each parameter in the signature.
        context = Parameter("context", Parameter.POSITIONAL_ONLY)
        vars(guarded)["__signature__"] = inspect.Signature([context, *declared.values()])
        shared = {flag: text for flag, text in _SHARED_HELP.items() if flag in declared}
        made = _Task(
            guarded,
            name=name,
            help=shared | help,
            positional=list(positional),
            iterable=[*repeatable, *({"set"} & declared.keys())],
            auto_shortflags=False,
        )
        made.words, made.remainder = words, remainder
        return made

    return decorate


def _flags_of(body: Body, words: str | None, more: Sequence[str]) -> dict[str, Parameter]:
    """Its parameters, with --config for `project`, and then those of `more` that it lacks."""
    flags = {}
    for name, parameter in inspect.signature(body).parameters.items():
        if name == "project":
            flags["config"] = parameter.replace(name="config", default=None)
        elif name != words and parameter.kind is not Parameter.VAR_KEYWORD:
            flags[name] = parameter
    for name in more:
        flags.setdefault(name, Parameter(name, Parameter.KEYWORD_ONLY, default=None))
    return flags


def print_help(name: str, task: Task[Any]) -> None:
    operands = [*(argument.upper() for argument in task.positional), "[--flags]"]
    operands += [f"[--] {task.words.upper()}..."] if isinstance(task, _Task) and task.words else []
    operands += ["[-- COMMAND...]"] if isinstance(task, _Task) and task.remainder else []
    flags = [
        flag for flag in task.get_arguments() if not flag.names[0].startswith(plain_words.PREFIX)
    ]
    print(help_pages.page(name, operands, task.__doc__ or "", flags))


def _text(value: str) -> str:
    """As a flag's kind, this keeps Invoke's own help from calling every value a STRING."""
    return str(value)


@contextlib.contextmanager
def _tidy_termination() -> Iterator[None]:
    """By default SIGTERM skips every `finally`, leaving half-written files and children behind."""
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(EXIT_TERMINATED))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def choice(flag: str, value: str, allowed: Collection[str]) -> str:
    if value not in allowed:
        raise UserError(f"--{flag} cannot be {value!r:.80}", f"use one of: {', '.join(allowed)}")
    return value


def whole_number(flag: str, value: str, minimum: int = 1) -> int:
    if value.isdecimal() and (len(value) > 100 or int(value) >= 2**64):
        raise UserError(f"--{flag} is too large: {value:.30}...", "use a smaller number")
    if not value.isdecimal() or int(value) < minimum:
        raise UserError(
            f"--{flag} cannot be {value!r:.80}", f"use a whole number from {minimum} up"
        )
    return int(value)


def comma_list(value: str | None) -> tuple[str, ...]:
    return tuple(part.strip() for part in (value or "").split(",") if part.strip())


def column_mapping(columns: str | None) -> dict[str, str]:
    pairs = [item.partition("=") for item in comma_list(columns)]
    if not all(part and name for part, _, name in pairs):
        raise UserError(
            f"--columns cannot be {columns!r}", "write it as prompt=NAME,completion=NAME"
        )
    return {part.strip().lower(): name for part, _, name in pairs}
