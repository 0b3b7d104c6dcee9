"""Are a recipe's prepared files still what `prepare` would write?"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuready.base.console import plural
from gpuready.checks.framework import check
from gpuready.findings import Finding, Place, failed, not_applicable, passed, skipped, warned
from gpuready.project import Project

if TYPE_CHECKING:
    from gpuready.recipe.schema import Recipe


@check("data.fresh", title="The prepared data matches its sources", needs=["data.files"])
def fresh(recipe: Recipe, project: Project) -> Finding:
    from gpuready.data.manifest import Settings, hash_inputs, input_files, read_manifest
    from gpuready.data.outputs import Outputs

    data = recipe.data
    outputs = Outputs.of(project, data)
    if (manifest := read_manifest(outputs)) is None:
        return not_applicable("the files were not made by prepare")
    again = manifest.flags.arguments(project)
    if outputs.hashes() != manifest.outputs:
        fix = (
            "carry your edits into the sources and run"
            f" `{project.command('prepare', *again, '--force')}`"
        )
        return failed(
            "data.stale",
            "the prepared files have been edited since",
            f"{fix}, or delete {outputs.manifest.name} to keep them",
        )
    settings = Settings.of(data, manifest.flags)
    if changed := [
        name
        for name in settings.__struct_fields__
        if getattr(settings, name) != getattr(manifest.settings, name)
    ]:
        return failed(
            "data.stale", f"data.{changed[0]} has changed since", project.command("prepare", *again)
        )
    inputs = hash_inputs(input_files(settings.patterns, project.root, outputs), project.root)
    if not inputs and manifest.inputs:
        return skipped("the sources are not on this machine")
    if changed := sorted({name for name, _ in inputs.items() ^ manifest.inputs.items()}):
        detail = (
            f"{plural(len(changed), 'source file')} changed, came or went"
            " since the data was prepared"
        )
        return failed(
            "data.stale",
            detail,
            project.command("prepare", *again),
            [Place.of(project.resolve(name)) for name in changed],
        )
    if manifest.ignored_fields is None:  # from the first release
        from gpuready.data.prepare import has_unfinished_run, is_outdated

        if is_outdated(project, manifest, outputs):
            detail = "an earlier gpuready prepared these rows, and misread some records"
            fix = project.command("prepare", *again)
            if has_unfinished_run(project):
                return warned("data.stale", detail, f"finish the run on them, then run `{fix}`")
            return failed("data.stale", detail, fix)
    origins = [plural(len(inputs), "unchanged source file")] * bool(inputs)
    origins += [f"{name} at commit {commit:.8}" for name, commit in manifest.datasets.items()]
    return passed(f"prepared from {' and '.join(origins)}")
