"""Are torch's files whole, and would the loader give it the libraries that it came with?"""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from gpuready.base.console import plural
from gpuready.checks.framework import check
from gpuready.facts.commands import Commands
from gpuready.facts.kernels import Kernels
from gpuready.findings import Finding, failed, passed, skipped, warned
from gpuready.machine import library_path
from gpuready.machine.environment import Environment
from gpuready.machine.loader import Trace, trace_torch

# Its interface is versioned symbols alone, so a copy that has them all is compatible.
_SYMBOLS_TELL_ALL = "libnvJitLink"


@check(
    "torch.files", title="torch's files are whole", needs=["torch.installed"], after=["torch.arch"]
)
def files(environment: Environment, commands: Commands) -> Finding:
    repair = commands.ours("fix-torch")
    for damage in environment.damage:
        if damage.overwritten_by:
            name = os.path.basename(damage.file)
            detail = f"{damage.overwritten_by} has overwritten {name} of {damage.package}"
            return failed("torch.mixed-cuda", f"{detail}, which torch needs", repair)
    if broken := [d for d in environment.damage if not _supplied_elsewhere(environment, d.file)]:
        first = broken[0]
        detail = f"{first.file} of {first.package} is {'missing' if first.missing else 'cut short'}"
        more = f", with {plural(len(broken) - 1, 'more file')}" if len(broken) > 1 else ""
        return failed("torch.damaged", detail + more, repair)
    if absent := environment.absent_imports:
        detail = f"torch needs {', '.join(absent)}, and that is not installed"
        return failed("torch.damaged", detail, repair)
    if "torch" not in environment.packages or not environment.packages["torch"].files:
        return passed("this build lists no files to compare")
    return passed(f"torch and {plural(len(environment.nvidia_wheels), 'NVIDIA wheel')} are whole")


def _supplied_elsewhere(environment: Environment, file: str) -> bool:
    """An image may delete a wheel's library in favour of the system's."""
    loaded = environment.trace.loaded if environment.trace else {}
    path = loaded.get(os.path.basename(file))
    return path is not None and not str(path).endswith(file)


@check("torch.libraries", title="The loader finds torch's own libraries", needs=["torch.files"])
def libraries(environment: Environment, kernels: Kernels, commands: Commands) -> Finding:
    trace = environment.trace
    if trace is None:
        return passed("torch loads") if kernels.ran else skipped("the loader cannot be asked")
    intruders = _from_library_path(environment, trace)
    # Binding every symbol is slow, so it waits for a reason to doubt them.
    bound = (
        _bind(environment) if trace.problems or intruders or environment.unmet else None
    ) or trace
    if bound.problems and (cause := _explain(environment, commands, bound, intruders)):
        return cause
    repair = commands.ours("fix-torch")
    if trace.problems:
        return failed("torch.damaged", f"torch cannot load: {trace.problems[0]}", repair)
    doubt, copy = _doubt(environment, intruders)
    if bound.problems:  # a build may leave a symbol to a library that is loaded before it
        doubt = warned("torch.damaged", f"torch may not load: {bound.problems[0]}", repair)
    if doubt and not kernels.ran:
        of_cudnn = any("cudnn" in name for name in (copy, *bound.problems[:1]))
        proven = of_cudnn and not kernels.options.quick and "cudnn" in _last_words(kernels)
        return replace(doubt, status="fail") if proven else doubt
    return passed(f"the loader finds all {len(trace.loaded)} libraries")


def _last_words(kernels: Kernels) -> str:
    return f"{kernels.launch.problem} {kernels.launch.finished.stderr}".lower()


def _bind(environment: Environment, without: tuple[str, ...] = ()) -> Trace | None:
    return trace_torch(
        environment.interpreter, environment.wheel_libraries, bind_symbols=True, without=without
    )


def _from_library_path(environment: Environment, trace: Trace) -> dict[Path, list[str]]:
    """Each library that comes from the environment's variables, with the entries that offer it."""
    own = set(environment.wheel_libraries.values())
    offers = {
        path: library_path.entries_offering(path, name)
        for name, path in trace.loaded.items()
        if path not in own
    }
    return {path: entries for path, entries in offers.items() if entries}


def _explain(
    environment: Environment, commands: Commands, trace: Trace, intruders: dict[Path, list[str]]
) -> Finding | None:
    repair = commands.ours("fix-torch")
    # A loader that met an unreadable file lists nothing, so every entry is then a suspect.
    entries = [e for variable in library_path.VARIABLES for e in library_path.entries(variable)]
    offering = [
        e for e in entries if not trace.loaded or any(e in each for each in intruders.values())
    ]
    for suspects in dict.fromkeys([*((entry,) for entry in offering), tuple(offering)]):
        mended = _bind(environment, suspects) if suspects else None
        if mended and {*mended.problems} < {*trace.problems}:
            return _shadowed(trace, mended, suspects)
    for demand, found in environment.unmet:
        if found:
            detail = (
                f"torch needs {demand.name}{demand.specifier}, and {found.version} is installed"
            )
            return failed("torch.mixed-cuda", f"{detail}: {trace.problems[0]}", repair)
    return None


def _shadowed(trace: Trace, mended: Trace, suspects: tuple[str, ...]) -> Finding:
    swapped = {
        path: mended.loaded[name]
        for name, path in trace.loaded.items()
        if mended.loaded.get(name, path) != path
    }
    detail = (
        f"{next(iter(swapped), suspects[0])} is loaded in place of the library that torch needs"
    )
    fix = library_path.without(suspects)
    # A folder that also holds the driver cannot leave the path, so the right one goes before it.
    if swapped and any(Path(entry, "libcuda.so.1").exists() for entry in suspects):
        fix = library_path.preferring(sorted({str(path.parent) for path in swapped.values()}))
    problem = next(problem for problem in trace.problems if problem not in mended.problems)
    return failed("torch.shadowed", f"{detail}: {problem}", fix)


def _doubt(
    environment: Environment, intruders: dict[Path, list[str]]
) -> tuple[Finding | None, str]:
    """What has every symbol and may still clash once it runs, and that library's name."""
    for name, own in environment.wheel_libraries.items():
        # cuDNN opens its parts by name later, so the trace does not show them.
        late = library_path.entries("LD_LIBRARY_PATH") if name.startswith("libcudnn_") else []
        copies = [path for path in intruders if path.name == name] + [Path(e, name) for e in late]
        for copy in copies:
            if _differs(copy, own) and not name.startswith(_SYMBOLS_TELL_ALL):
                detail = f"{copy} comes before torch's own copy and differs, so the two may clash"
                fix = library_path.without(library_path.entries_offering(copy, name))
                return warned("torch.shadowed", detail, fix), name
    for demand, found in environment.unmet:
        if found and environment.is_older_than_wanted(demand):
            detail = (
                f"torch was built with {demand.name}{demand.specifier}; {found.version} is older"
            )
            fix = environment.interpreter.pip_install(f"{demand.name}{demand.specifier}")
            return warned("torch.mixed-cuda", detail, fix), demand.name
    return None, ""


def _differs(copy: Path, own: Path) -> bool:
    return copy.exists() and own.exists() and copy.stat().st_size != own.stat().st_size
