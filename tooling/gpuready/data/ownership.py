"""`prepare` deletes or replaces only what it can show that it wrote."""

from __future__ import annotations

import contextlib

import msgspec

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.base.files import partials_of
from gpuready.data.manifest import Manifest, read_manifest
from gpuready.data.outputs import Outputs


def clear_killed_run(outputs: Outputs) -> None:
    """Its manifest is put in place last, and until then vouches for the files that went before."""
    for partial in partials_of(outputs.manifest):
        with contextlib.suppress(ValueError):
            written = msgspec.json.decode(partial.read_bytes(), type=Manifest).outputs
            earlier = previous.outputs if (previous := read_manifest(outputs)) else {}
            for name, found in outputs.hashes().items():
                if found and found == written.get(name) != earlier.get(name):
                    getattr(outputs, name).unlink()
            if not previous:  # with no manifest, they would be taken for sources
                for path in {outputs.rejected, outputs.origins} - {*outputs.foreign_reports()}:
                    path.unlink(missing_ok=True)
    for path in outputs.every:
        for partial in partials_of(path):
            partial.unlink()


def refuse_to_lose_work(
    outputs: Outputs, previous: Manifest | None, present: dict[str, str | None]
) -> None:
    foreign = [
        getattr(outputs, name)
        for name, found in present.items()
        if found and (not previous or previous.outputs.get(name) != found)
    ]
    foreign += [outputs.manifest] if previous is None and outputs.manifest.exists() else []
    if foreign := foreign + outputs.foreign_reports():
        raise UserError(
            f"{short_path(foreign[0])} was written or edited by someone"
            " else, and would be overwritten",
            "move it away or carry your edits into the sources; --force overwrites it",
        )
