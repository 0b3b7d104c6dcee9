"""Absolute paths in a command, its code and its settings, turned into the shadow's.

Only the shadow's copies are rewritten. That works alike for Python, native code and the shell.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from gpuready.base.system import is_windows
from gpuready.observe import shadow

_CODE, _SETTINGS = (".py", ".sh", ".slurm", ".sbatch"), (".yaml", ".yml", ".json", ".toml", ".env")
_LARGEST_SETTINGS, _MOST_OPENED = 2**14, 50
# Not the end of another path or of a sum of strings, and no part of a URL or a division.
_PATH = re.compile(
    r"""(?:^|(?<=[\s=:,(\[>])(?=/\w+/)|(?<=[ =])|(?<=["'])(?<![\w})]["'])(?<!\+ ["'])(?<!\+["'])"""
    r"""|(?<=\b[rf]["'])(?<!\+ [rf]["']))/(?P<top>\w[\w.-]*)(?P<rest>(?:/[\w.@+-]+)*)"""
)
_SYSTEMS = re.compile(r"usr|s?bin|lib\w*|etc|proc|sys|dev|run|var|opt|System|nix|snap")
_USUAL = re.compile(
    r"content|kaggle|workspace|outputs?|data(sets)?|models?|checkpoints?|results?|scratch|app|logs"
)
_WORKING_FOLDERS = ("/content", "/kaggle/working")  # Colab's and Kaggle's


class AbsolutePaths:
    def __init__(self, root: Path, working: Path, python: Path):
        self._root, self._working, self._python = root, working, python
        self._opened: set[str] = set()

    def redirect(self, text: str) -> str:
        return text if is_windows() else _PATH.sub(self._redirected, text)

    def _redirected(self, found: re.Match[str]) -> str:
        path, top = Path(found[0]), found["top"]
        is_path = found["rest"] or _USUAL.fullmatch(top) or os.path.isdir(path)
        is_system = _SYSTEMS.fullmatch(top) and not path.is_relative_to("/opt/ml")
        if not is_path or is_system or path.is_relative_to(self._python):
            return found[0]
        self.open(path)
        return f"{self._root}{found[0]}"

    def open(self, path: Path) -> None:
        """So that it can be written in the shadow."""
        if str(path) in self._opened or len(self._opened) >= _MOST_OPENED:
            return
        self._opened.add(str(path))
        for name in _WORKING_FOLDERS:
            copy = shadow.under(self._root, Path(name))
            if path.is_relative_to(name) and not os.path.lexists(copy):
                copy.parent.mkdir(exist_ok=True)
                copy.symlink_to(self._working)
        shadow.open_way(self._root, path)

    def redirect_files(self, folders: Sequence[Path]) -> None:
        files = [
            Path(top, name)
            for folder in folders
            for top, _, names in os.walk(folder)
            for name in names
        ]
        for file in dict.fromkeys(files):
            is_settings = (
                file.name.endswith(_SETTINGS) and file.lstat().st_size <= _LARGEST_SETTINGS
            )
            if (file.suffix in _CODE or is_settings) and not file.is_symlink():
                text = file.read_bytes().decode("latin-1")  # which keeps every byte
                if (changed := self.redirect(text)) != text:
                    file.chmod(file.stat().st_mode | 0o200)
                    file.write_bytes(changed.encode("latin-1"))
