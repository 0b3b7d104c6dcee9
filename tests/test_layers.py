"""Imports run one way, as docs/architecture.md describes."""

import ast
from pathlib import Path

import gpuready

PACKAGE = Path(gpuready.__file__).parent
LAYERS = """
    __init__ __main__ packaged_noxfile / cli sessions api / tasks / workflow hardware
    / repair training regression / diagnosis / checks telemetry / run engine / data catalog
    / machine model / project / recipe report workers / findings / base
"""
DEPTH = {part: depth for depth, layer in enumerate(LAYERS.split("/")) for part in layer.split()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_each_part_imports_only_from_below():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE)
        part = name.parts[0].removesuffix(".py")
        used = {words[1] for words in imports(path) if words[0] == "gpuready"} - {part}
        wrong += [f"{name} imports {other}" for other in used if DEPTH[other] <= DEPTH[part]]
    assert wrong == []


def test_only_workers_import_torch_and_they_need_nothing_else_of_ours():
    for path in PACKAGE.rglob("*.py"):
        names = list(imports(path))
        if "workers" not in path.parts:
            assert not {"torch", "transformers", "pynvml"} & {words[0] for words in names}, path
        elif path.name != "client.py":
            assert {words[1] for words in names if words[0] == "gpuready"} <= {"workers"}, path
