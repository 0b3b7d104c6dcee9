"""The preflight's flags, read in one way for the task and for `gpuready.preflight`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gpuready.tasks import torchrun
from gpuready.tasks.common import choice, comma_list

if TYPE_CHECKING:
    from gpuready.checks.facts import Facts


def facts_for(
    *,
    config: str | None,
    python: str | None,
    device: str,
    quick: bool,
    only: str | None,
    ignore: str | None,
    strict: bool,
    for_gpu: str | None,
    trainer: str | None,
    method: str | None,
    overrides: Sequence[str] | None,
    cluster: Mapping[str, str | None],
    prefer_own_python: bool = False,
) -> Facts:
    from gpuready.catalog.cards import find_card, split_count
    from gpuready.checks.facts import Facts, Options
    from gpuready.project import Project

    device = choice("device", device, ("cuda", "cpu"))
    count, card = split_count(for_gpu or "")
    options = Options(
        python=python,
        device="cpu" if for_gpu else device,
        for_gpu=find_card(card) if for_gpu else None,
        gpu_count=count,
        cluster=torchrun.read_cluster(cluster),
        quick=quick,
        only=comma_list(only),
        ignore=comma_list(ignore),
        strict=strict,
        prefer_own_python=prefer_own_python,
    )
    return Facts(Project.find(config, trainer, method, overrides), options)
