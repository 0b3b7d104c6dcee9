"""Lock files whose next sync would undo a repair, and the lines that prevent it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuready.base.commands import short_path
from gpuready.catalog.builds import Build
from gpuready.repair.sources import PYTORCH_INDEX

_UV = """\
  dependencies = ["torch=={version}"]   # under [project]

  [tool.uv.sources]
  torch = {{ index = "pytorch" }}

  [[tool.uv.index]]
  name = "pytorch"
  url = "{url}"
  explicit = true"""
_POETRY = """\
  [tool.poetry.dependencies]
  torch = {{ version = "{version}", source = "pytorch" }}

  [[tool.poetry.source]]
  name = "pytorch"
  url = "{url}"
  priority = "explicit\""""


def lock_warnings(folders: Iterable[Path], build: Build) -> Iterator[str]:
    same = {str(build), str(build.version)} if build.plain else {str(build)}
    url = f"{PYTORCH_INDEX}/{build.torch.version.local}"
    for folder in dict.fromkeys(folders):
        for tool, lines in (("uv", _UV), ("poetry", _POETRY)):
            path = folder / f"{tool}.lock"
            text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
            locked = re.findall(r'^name = "torch"\nversion = "(.+)"', text, re.MULTILINE)
            if locked and not same.intersection(locked):
                yield (
                    f"{short_path(path)} pins torch {locked[0]}, so `{tool} sync` will undo this.\n"
                    f"Put these lines in pyproject.toml, then run `{tool} lock`:\n\n"
                    + lines.format(version=build.version, url=url)
                )
