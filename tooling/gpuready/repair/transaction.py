"""Swapping files in an environment so that it always ends wholly old or wholly new.

The journal names every file before one is moved, and each phase is recorded before it begins.
Going back is only renames, so it needs no network, and it can itself be interrupted and resumed.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
import msgspec

from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write, replacing
from gpuready.base.system import flush_disks
from gpuready.machine.interpreter import Interpreter
from gpuready.machine.repair_state import Phase, read_phase

JOURNAL_VERSION = 1


class Journal(msgspec.Struct, frozen=True, kw_only=True):
    version: int = JOURNAL_VERSION
    torch_before: str | None
    torch_after: str | None
    # Relative to site-packages. The file `old[n]` is kept as `old/<n>` beside the journal.
    old: list[str]
    new: list[str]


class Transaction:
    def __init__(self, interpreter: Interpreter):
        self.site = interpreter.install_site
        self.folder = interpreter.repair_folder
        self._current = self.folder / "current"

    @property
    def _kept(self) -> list[Path]:
        """The repairs that can be undone, oldest first: `last`, `last-0001` and so on."""
        return sorted(self.folder.glob("last*"))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder / "lock").acquire(timeout=0)
        except filelock.Timeout as error:
            raise UserError(
                f"another gpuready is changing {self.site}", "wait for it to finish"
            ) from error
        with lock:
            yield

    def settle(self) -> bool:
        """`recover`, taking the lock only if there is something to recover."""
        if not self._current.exists():
            return False
        with self.locked():
            return self.recover()

    def recover(self) -> bool:
        """Settle what a killed run left behind. True if that meant putting files back."""
        phase = read_phase(self._current)
        if phase is Phase.DONE:
            self.commit()
        else:
            self.roll_back()
        return phase not in (None, Phase.DONE)

    def begin(self) -> Path:
        """A work folder on the environment's own disk, so that installing is only renaming."""
        (self._current / "work").mkdir(parents=True, exist_ok=True)
        # A name of its own, since the pip of a killed run may still be writing to the last one.
        return Path(tempfile.mkdtemp(dir=self._current / "work"))

    def swap(
        self, outgoing: Iterable[Path], staged_root: Path, before: str | None, after: str | None
    ) -> None:
        staged = [path for path in staged_root.rglob("*") if path.is_symlink() or not path.is_dir()]
        places = [Path(self.site.anchor, path.relative_to(staged_root)) for path in staged]
        leaving = {os.path.normpath(path) for path in _with_bytecode([*outgoing, *places])}
        old = sorted(path for path in leaving if os.path.islink(path) or os.path.isfile(path))
        journal = Journal(
            torch_before=before,
            torch_after=after,
            old=self._relative(old),
            new=self._relative(places),
        )
        (self._current / "old").mkdir()
        atomic_write(self._current / "journal.json", msgspec.json.encode(journal))
        self._enter(Phase.SETTING_ASIDE)
        for number, path in enumerate(old):
            _move(Path(path), self._current / "old" / str(number))
        self._prune(map(Path, old))
        self._enter(Phase.INSTALLING)
        for source, place in zip(staged, places, strict=True):
            _move(source, place)
        self._enter(Phase.VERIFYING)

    def commit(self, *, keep_for_undo: bool = True) -> None:
        self._enter(Phase.DONE)
        shutil.rmtree(self._current / "work", ignore_errors=True)
        if keep_for_undo:
            number = int(kept[-1].name.partition("-")[2] or 0) + 1 if (kept := self._kept) else 0
            self._current.rename(self.folder / (f"last-{number:04}" if number else "last"))
        else:
            self._discard(self._current)

    def roll_back(self) -> None:
        phase = read_phase(self._current)
        if phase is not None:
            journal = self._read_journal(self._current)
            shutil.rmtree(self._current / "work", ignore_errors=True)  # the disk may be full
            # Once old files are coming back, a new file's name may be an old file again.
            if phase not in (Phase.SETTING_ASIDE, Phase.RESTORING):
                self._enter(Phase.REMOVING)
                new = list(_with_bytecode(self._absolute(journal.new)))
                for path in new:
                    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                        path.unlink()
                self._prune(new)
                self._enter(Phase.RESTORING)
            for number, path in enumerate(self._absolute(journal.old)):
                if os.path.lexists(kept := self._current / "old" / str(number)):
                    _move(kept, path)
            flush_disks()
        self._discard(self._current)

    def last_repair(self) -> Journal | None:
        return self._read_journal(kept[-1]) if (kept := self._kept) else None

    def undo_size(self) -> int:
        return sum(path.lstat().st_size for path in self.folder.glob("last*/old/*"))

    def undo(self) -> None:
        journal = self._read_journal(last := self._kept[-1])
        new = set(journal.new)
        gone = [
            path for path in journal.new if _is_record(path) and not (self.site / path).exists()
        ]
        back = [
            path
            for path in journal.old
            if _is_record(path) and path not in new and (self.site / path).exists()
        ]
        if changed := gone + back:
            raise UserError(
                f"{Path(changed[0]).parent.stem} has changed since the repair, so undoing it would"
                " mix two installations",
                "install the torch that you want with --torch",
            )
        last.rename(self._current)
        self._enter(Phase.REMOVING)
        self.roll_back()

    def _enter(self, phase: Phase) -> None:
        flush_disks()  # after a power cut, the disk must not be behind the journal
        atomic_write(self._current / "phase", phase.value)
        flush_disks()

    def _read_journal(self, folder: Path) -> Journal:
        path = folder / "journal.json"
        try:
            journal = msgspec.json.decode(path.read_bytes(), type=Journal)
        except msgspec.DecodeError as error:
            raise UserError(
                f"{path} is unreadable: {error}", f"delete {folder} and repair again"
            ) from error
        if journal.version > JOURNAL_VERSION:
            raise UserError(f"{path} was written by a newer gpuready", "upgrade gpuready")
        return journal

    def _discard(self, folder: Path) -> None:
        """Renamed first, so that a half-deleted journal is never taken for a real one."""
        trash = self.folder / "trash"
        shutil.rmtree(trash, ignore_errors=True)
        if folder.exists():
            folder.rename(trash)
            shutil.rmtree(trash, ignore_errors=True)

    def _prune(self, files: Iterable[Path]) -> None:
        """Python would import an empty folder as a package."""
        keep = {self.site, *self.site.parents}
        folders = {
            parent
            for folder in {file.parent for file in files}
            for parent in (folder, *folder.parents)
        }
        for folder in sorted(folders - keep, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _relative(self, paths: Iterable[str | Path]) -> list[str]:
        return [Path(os.path.relpath(path, self.site)).as_posix() for path in paths]

    def _absolute(self, paths: Iterable[str]) -> list[Path]:
        return [Path(os.path.normpath(self.site / path)) for path in paths]


def _is_record(path: str) -> bool:
    return path.endswith(".dist-info/RECORD") and path.count("/") == 1


def _with_bytecode(paths: Iterable[Path]) -> Iterator[Path]:
    """Python writes these after installation, so no record lists them all."""
    stems: dict[Path, set[str]] = {}
    for path in paths:
        yield path
        if path.suffix == ".py":
            stems.setdefault(path.parent / "__pycache__", set()).add(path.stem)
    for folder, names in stems.items():
        yield from (path for path in folder.glob("*.pyc") if path.name.partition(".")[0] in names)


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.replace(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with replacing(destination) as partial:
            shutil.copy2(source, partial, follow_symlinks=False)
        source.unlink()
