"""From the name of a model to a GGUF file, converting it once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from gpuready.base.console import say
from gpuready.base.errors import UserError
from gpuready.base.files import fingerprint, hash_file, locked
from gpuready.engine import tiny
from gpuready.engine.architectures import Architecture
from gpuready.engine.convert import Packed, convert
from gpuready.engine.vocabulary import extract_tokenizer
from gpuready.model.files import ModelFiles, open_model
from gpuready.model.tokenizer import Tokenizer
from gpuready.project import Project

TINY = "tiny"

_CONVERTER = "architectures checkpoint config convert families features vocabulary"
_LARGEST_HASHED = 64 << 20


@dataclass(frozen=True)
class Source:
    """A transformers model that the engine supports. Its weights may not be downloaded yet."""

    project: Project
    name: str
    files: ModelFiles
    architecture: Architecture
    is_tiny: bool = False  # one that we generated
    packed: Mapping[str, Packed] = field(default_factory=dict)

    @property
    def experts(self) -> int:
        return self.architecture.count("expert_count")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.files.folder)

    @cached_property
    def identity(self) -> str:
        """Changes whenever the model does."""
        # A hidden file may be one that another process is still writing.
        files = (file for file in self.files.folder.glob("[!.]*") if file.is_file())
        return self.files.commit or fingerprint({file.name: _identify(file) for file in files})

    def gguf(self, quant: str, expert_quant: str | None = None) -> Path:
        folder = self.project.state("models", fingerprint(self.name))
        label = quant if expert_quant in (None, quant) else f"{quant}+{expert_quant}"
        converter = [hash_file(Path(__file__).with_stem(name)) for name in _CONVERTER.split()]
        path = folder / f"{label}-{fingerprint(self.identity, converter)}.gguf"
        with locked(folder / "lock", f"converting {self.name}"):
            if not path.exists():
                self.files.download()
                if not self.is_tiny:
                    say(f"Converting {self.name} to {label}...")
                for outdated in cached_files(folder, label, ".gguf"):
                    outdated.unlink()
                convert(
                    self.files.folder, path, quant, expert_quant=expert_quant, packed=self.packed
                )
        return path


def open_source(project: Project, name: str) -> Source:
    """`name` is "tiny", a Hub name or a folder. Raises Unsupported before any weights download."""
    if name.endswith(".gguf"):
        raise UserError(f"{name} is a GGUF file", "name the model or folder that it came from")
    if name == TINY:
        return open_tiny(project, TINY, tiny.ROUTED)
    files = open_model(project, name)
    architecture = Architecture(files.config)
    list(architecture.parts(files.weights.shapes))
    return Source(project, name, files, architecture)


def open_tiny(
    project: Project, name: str, config: dict[str, Any], packing: tiny.Packing | None = None
) -> Source:
    writers = [hash_file(Path(__file__).with_stem(stem)) for stem in ("tiny", "tiny_shapes")]
    folder = project.state("models", f"tiny-{fingerprint(config, packing, writers)}")
    packed = tiny.random_blocks(config, packing or {})
    if not (folder / "config.json").exists():
        tiny.write_tiny(folder, config, packed)
    files = open_model(project, str(folder))
    return Source(project, name, files, Architecture(files.config), True, packed)


def default_model(project: Project) -> str:
    recipe = project.recipe
    if recipe is None:
        raise UserError("no model is named, and there is no recipe", "name one with --model")
    return recipe.engine.model or recipe.model.base_model


def default_quant(project: Project) -> str:
    return project.recipe.engine.quant if project.recipe else "q8_0"


def find_gguf(project: Project, name: str, quant: str, expert_quant: str | None = None) -> Path:
    """Here `name` may also be a GGUF file, which is used as it is."""
    if not name.endswith(".gguf"):
        return open_source(project, name).gguf(quant, expert_quant)
    if not (path := project.resolve(name)).is_file():
        raise UserError(f"there is no file at {path}", "correct the path after --model")
    return path


def find_tokenizer(project: Project, name: str) -> Tokenizer:
    if not name.endswith(".gguf"):
        return open_source(project, name).tokenizer
    path = project.resolve(name)
    folder = project.state("tokenizers", fingerprint(path, _identify(path)))
    if not (folder / "tokenizer.json").exists():
        extract_tokenizer(path, folder)
    return Tokenizer(folder)


def cached_files(folder: Path, label: str, suffix: str) -> list[Path]:
    """Those that we named after a fingerprint. Any other file there is someone else's."""
    return list(folder.glob(f"{label}-{'[0-9a-f]' * len(fingerprint())}{suffix}"))


def _identify(file: Path) -> object:
    """Hashing gigabytes would take longer than the run. Any write changes the ctime."""
    status = file.stat()
    if status.st_size <= _LARGEST_HASHED:
        return hash_file(file)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
