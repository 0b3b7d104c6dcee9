"""Imports run one way, as docs/architecture.md describes."""

import ast
import re
from pathlib import Path

import gpuready

PACKAGE = Path(gpuready.__file__).parent
PAGE = (Path(__file__).parent.parent / "docs/architecture.md").read_text()
TABLE = PAGE.partition("| Part |")[2].partition("\n\n")[0]
LAYERS = [re.findall(r"`(\w+)`", row) for row in re.findall(r"^\|([^|]+)\|", TABLE, re.MULTILINE)]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_the_page_has_every_part_and_few_are_loose():
    parts = [path for path in PACKAGE.iterdir() if path.name != "__pycache__"]
    assert {path.stem for path in parts if path.suffix in ("", ".py")} == DEPTH.keys()
    assert sum(path.suffix == ".py" for path in parts) <= 8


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


def opens_text(call):
    name = getattr(call.func, "attr", getattr(call.func, "id", ""))
    if name != "open":
        return name in ("read_text", "write_text")
    is_binary = any("b" in str(getattr(argument, "value", "")) for argument in call.args)
    return not is_binary and not ast.unparse(call.func).startswith(("os.", "gzip."))


def test_every_text_file_is_opened_with_an_encoding():
    bare = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and opens_text(node) and "utf-8" not in ast.unparse(node)
        if not any(keyword.arg == "encoding" for keyword in node.keywords)
    ]
    assert " ".join(bare) == ""
