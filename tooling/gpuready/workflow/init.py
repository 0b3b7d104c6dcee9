"""`init`: the few files that make a folder a gpuready project. Nothing is overwritten."""

from __future__ import annotations

import itertools
import json
from dataclasses import dataclass, field
from pathlib import Path

from gpuready.base.commands import short_path
from gpuready.base.console import printable
from gpuready.base.files import atomic_write
from gpuready.data.guess import guess_columns, try_source
from gpuready.data.sources import open_source, portable, require_data
from gpuready.project import Project

_HOOKS = {
    "tasks.py": "from gpuready.tasks import collection\n\nns = collection(globals())\n",
    "noxfile.py": "from gpuready import sessions\n\nsessions.register()\n",
}
_EXAMPLE_FILES = ("guard.py", "probes.jsonl", "corpus/*")
_EXAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OWN_RECIPE = """\
# Paths are from the project's root. Only model.base_model is required.
version: 1

model:
  base_model: {model}
  max_seq_length: 2048  # the preflight says what length your rows need

quantization:
  load_in_4bit: true  # QLoRA; false gives plain LoRA

lora:
  r: 16
  alpha: 32
  target_modules: all-linear

training:
  output_dir: outputs/run
  num_train_epochs: 3
  per_device_train_batch_size: 1
  gradient_accumulation_steps: 8
  learning_rate: 2e-4

data:
  sources: {sources}  # files, folders, globs or Hub datasets, which `prepare` converts and splits
  {columns}
  eval_split: 0.2

engine:
  model: {model}  # what the regressions judge the engine on
"""


@dataclass
class Scaffold:
    written: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    to_add: dict[str, str] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # about the data

    def write(self, path: Path, content: str) -> None:
        if path.exists() or path.is_symlink():
            self.kept.append(short_path(path))
        else:
            atomic_write(path, content)
            self.written.append(short_path(path))

    def describe(self) -> str:
        lines = [f"Wrote {name}" for name in self.written]
        lines += [f"Kept {name} as it is" for name in self.kept]
        for name, text in self.to_add.items():
            lines += ["", f"Add these lines at the end of {name}:", ""]
            lines += [f"    {line}".rstrip() for line in text.splitlines()]
        return "\n\n".join(["\n".join(lines), *map(printable, self.notes)])


def initialise(
    root: Path, recipe: Path, *, model: str | None, data: list[str], columns: dict[str, str]
) -> Scaffold:
    scaffold = Scaffold()
    sources = [portable(name, root, root) for name in data]
    if sources:
        _try_data(scaffold, root, sources, columns, may_guess=not columns and not recipe.exists())
    if recipe.exists():
        scaffold.kept.append(short_path(recipe))
    elif data:
        scaffold.write(recipe, _own_recipe(model or _EXAMPLE_MODEL, sources, scaffold.columns))
    else:
        text = _copy_example(scaffold, root)
        scaffold.write(recipe, text.replace(_EXAMPLE_MODEL, _quoted(model)) if model else text)
    for name, text in _HOOKS.items():
        # Invoke also takes a package named `tasks`, which a new tasks.py would hide.
        package = root / name.removesuffix(".py") / "__init__.py"
        path = package if package.exists() else root / name
        scaffold.write(path, text)
        if "gpuready" not in path.read_text(encoding="utf-8", errors="replace"):
            scaffold.to_add[short_path(path)] = text
    return scaffold


def _try_data(
    scaffold: Scaffold, root: Path, names: list[str], columns: dict[str, str], *, may_guess: bool
) -> None:
    sources = [open_source(Project(root), name) for name in names]
    for source in sources:
        require_data(source)
    scaffold.columns = columns
    for source in sources:
        problem, fields = try_source(source, scaffold.columns)
        if may_guess and fields and (guess := guess_columns(sources, fields)):
            scaffold.columns = guess
            mapped = ", ".join(f"{name} as the {part}" for part, name in guess.items())
            scaffold.notes.append(f"data.columns takes {mapped}. Correct it if that is wrong.")
        elif problem:
            fix = problem.fix
            if fields and not columns:
                fix = "in the recipe, set data.columns to {prompt: FIELD, completion: FIELD}"
            scaffold.notes.append(f"The data cannot be prepared yet. {problem.message}\nfix: {fix}")


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)  # JSON is YAML, whatever the text holds


def _own_recipe(model: str, sources: list[str], columns: dict[str, str]) -> str:
    hint = "# columns: {prompt: question, completion: answer}  # if the layout is not recognised"
    return _OWN_RECIPE.format(
        model=_quoted(model),
        sources=_quoted(sources),
        columns=f"columns: {_quoted(columns)}" if columns else hint,
    )


def _copy_example(scaffold: Scaffold, root: Path) -> str:
    """Returns its recipe. If the user has files of those names, it goes in a folder of its own."""
    package = Path(__file__).parent.parent
    example = next(p for p in (package / "example", package.parents[1] / "training") if p.is_dir())
    files = [file for pattern in _EXAMPLE_FILES for file in sorted(example.glob(pattern))]
    folders = itertools.chain(["training"], (f"training/example_{n}" for n in itertools.count(1)))
    names = [pattern.partition("/")[0] for pattern in _EXAMPLE_FILES]
    folder = next(f for f in folders if not any((root / f / name).exists() for name in names))
    for file in files:
        scaffold.write(root / folder / file.relative_to(example), file.read_text(encoding="utf-8"))
    text = (example / "config.yaml").read_text(encoding="utf-8").replace("training/", f"{folder}/")
    module = ".".join([*Path(folder).parts[1:], "guard"])
    return text.replace("guard: guard:", f"guard: {module}:")
