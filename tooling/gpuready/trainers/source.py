"""An installed trainer's source, which is parsed and never imported."""

from __future__ import annotations

import ast
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpuready.machine.environment import Environment
from gpuready.machine.packages import Package

_MOST_HOPS = 8  # through re-exports and aliases, which can form a cycle


class Definition(NamedTuple):
    module: str
    node: ast.ClassDef


class Source:
    def __init__(self, environment: Environment, package: Package):
        self.environment, self.package, self.version = environment, package, package.version
        checkout = _checkout_of(package)
        self.is_editable, self._folders = bool(checkout), [*checkout, *environment.interpreter.path]
        self._trees: dict[str, ast.Module] = {}

    def file(self, name: str) -> Path | None:
        """By its path in site-packages, for the trainer or for any package beside it."""
        return next((path for f in self._folders if (path := f / name).exists()), None)

    def tree(self, module: str) -> ast.Module:
        """Empty if there is no such module, or it is for a newer Python than ours."""
        if module not in self._trees:
            path = self._module_file(module)
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._trees[module] = ast.parse(path.read_bytes() if path else "")
            except (OSError, SyntaxError, ValueError):
                self._trees[module] = ast.parse("")
        return self._trees[module]

    def find_class(self, module: str, name: str, hops: int = _MOST_HOPS) -> Definition | None:
        """The class that this name means in that module."""
        for node in _statements(self.tree(module)):
            if isinstance(node, ast.ClassDef) and node.name == name:
                return Definition(module, node)
        for home, original in self._origins(module, name) if hops else ():
            if found := self.find_class(home, original, hops - 1):
                return found
        return None

    def assigned(self, module: str, name: str) -> ast.expr | None:
        """What is first assigned to that name, anywhere in the module."""
        for node in ast.walk(self.tree(module)):
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
                return node.value
        return None

    def _module_file(self, module: str) -> Path | None:
        stem = module.replace(".", "/")
        return self.file(f"{stem}.py") or self.file(f"{stem}/__init__.py")

    def _origins(self, module: str, name: str) -> Iterator[tuple[str, str]]:
        """Where an import or an alias takes the name from. A fallback's `else` comes first."""
        for node in reversed(list(_statements(self.tree(module)))):
            match node:
                case ast.ImportFrom(names=aliases):
                    for alias in (a for a in aliases if (a.asname or a.name) == name):
                        yield self._absolute(module, node), alias.name
                case ast.Assign([ast.Name(target)], ast.Name(original)) if target == name:
                    yield module, original

    def _absolute(self, module: str, node: ast.ImportFrom) -> str:
        if not node.level:
            return node.module or ""
        file = self._module_file(module)
        parts = module.split(".") + ["__init__"] * bool(file and file.stem == "__init__")
        return ".".join([*parts[: -node.level], *filter(None, [node.module])])


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    """All but those within a class."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
            if not isinstance(child, ast.ClassDef):
                yield from _statements(child)


def _checkout_of(package: Package) -> list[Path]:
    """axolotl and LLaMA-Factory are mostly installed with `pip install -e`."""
    from urllib.parse import urlparse
    from urllib.request import url2pathname

    try:
        origin = json.loads((package.metadata / "direct_url.json").read_bytes())
        editable = origin["dir_info"]["editable"]
        folder = Path(url2pathname(urlparse(origin["url"]).path))
    except (OSError, ValueError, LookupError, TypeError):
        return []
    return [folder / "src", folder] if editable else []
