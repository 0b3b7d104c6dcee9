"""What would the user's own command write, delete and send?"""

from __future__ import annotations

from collections.abc import Iterator

from gpuready.checks.framework import check
from gpuready.findings import Finding, passed, warned
from gpuready.observe.observation import Observation
from gpuready.trainers.command.settings import place_of
from gpuready.trainers.config_rows import unseeded_split


@check("run.effects", title="The command deletes none of your files")
def effects(observation: Observation) -> Iterator[Finding]:
    done: dict[str, list[str]] = {}
    for verb, _, what in (change.partition(" ") for change in observation.writes):
        done.setdefault(verb, []).append(what)
    parts = [
        f"{verb} {', '.join(done[past])}"
        for verb, past in (("create", "created"), ("change", "changed"), ("change", "and"))
        if past in done
    ]
    extent = "" if observation.is_complete else "as far as it ran, "
    yield passed(f"{extent}it would {'; '.join([*parts, *observation.sends]) or 'write nothing'}")
    if deleted := done.get("deleted"):
        yield warned(
            "run.deletes-files",
            f"it would delete or move {', '.join(deleted)}",
            "copy what you want to keep, or give the run another folder",
            map(place_of, observation.record["deletes"]),
        )
    if line := observation.record.get("unseeded_split"):
        yield unseeded_split("train_test_split", "pass it seed=42", (place_of(line),))
