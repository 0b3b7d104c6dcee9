"""ruff's PLW1514 has this rule too, but it misses most calls on a Path."""

import ast
from pathlib import Path

import gpuready

PACKAGE = Path(gpuready.__file__).parent


def opens_text(call):
    name = getattr(call.func, "attr", getattr(call.func, "id", ""))
    if name != "open":
        is_ours = ast.unparse(call.func) in ("read_text", "textfile.read_text")
        return name in ("read_text", "write_text") and not is_ours
    is_binary = any("b" in str(getattr(argument, "value", "")) for argument in call.args)
    opens_no_text = ("os.", "gzip.", "source.", "self.", "paths.")
    return not is_binary and not ast.unparse(call.func).startswith(opens_no_text)


def test_every_text_file_is_opened_with_an_encoding():
    bare = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and opens_text(node) and "utf-8" not in ast.unparse(node)
        if not any(keyword.arg == "encoding" for keyword in node.keywords)
    ]
    assert " ".join(bare) == ""
