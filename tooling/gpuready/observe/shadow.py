"""A folder's shadow: the same tree, with small files copied and large ones linked."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

SMALL_FILE, SMALL_CACHED_FILE = 2**20, 2**16
# Past these limits, files are linked whatever their size, and folders are linked whole.
MOST_COPIED, MOST_ENTRIES, MOST_IN_FOLDER = 2**28, 10_000, 1_000
_INSTALLED = {".git", ".cache", "node_modules", "site-packages", "__pycache__"}
_IN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_KERNELS = {Path("/dev"), Path("/proc"), Path("/sys")}  # reading a file there can block
_MOST_LINES = 20

Listing = dict[str, tuple[int, int, int]]


def under(root: Path, path: Path) -> Path:
    return root / path.drive.strip("\\").replace(":", "") / path.relative_to(path.anchor)


def shadow_folder(folder: Path, root: Path, hidden: Collection[Path], home: Path) -> None:
    """Make `root` stand for the whole disk, so that a path may climb out of `folder`.

    Outside `folder` all is linked, apart from the way to it, to `home` and to each hidden path.
    Those are real folders, so what is written at a hidden path stays in the shadow.
    """
    paths = [folder / path for path in hidden]
    left_out = {path.resolve() for path in paths} - {folder, *folder.parents}
    ways = {way.resolve() for path in (*paths, *left_out) for way in path.parents}
    ways = {way for end in (*ways, folder, home) for way in (end, *end.parents)}
    left_out.add(root.parent)
    for way in sorted(ways):
        is_outside = not any(way.is_relative_to(path) for path in (folder, *left_out))
        if is_outside and os.path.isdir(way):
            (copy := under(root, way)).mkdir(parents=True, exist_ok=True)
            for entry in _entries(way):
                real = Path(os.path.realpath(entry) if entry.is_symlink() else entry)
                is_shadowed = real in ways or real.is_relative_to(folder)
                if real not in left_out and (entry.is_symlink() or not is_shadowed):
                    link(under(root, real) if is_shadowed else real, copy / entry.name)
    _mirror(folder, under(root, folder), left_out, ways, is_cache=False)


def open_way(root: Path, path: Path) -> None:
    """Put real folders in place of the links that lead to a path, and shadow what is there."""
    copy = root
    for depth, part in enumerate(path.parts[1:], 1):
        real = Path(os.path.realpath(copy := copy / part))
        if depth == 1 and not os.path.lexists(copy):
            copy.mkdir()
        if not copy.is_symlink() or real.is_relative_to(root):
            continue
        copy.unlink()
        if not os.path.isdir(real):
            _copy_or_link(real, copy, SMALL_FILE)
        elif 1 < depth == len(path.parts) - 1:
            _mirror(real, copy, {root.parent}, set(), is_cache=False)
        else:
            copy.mkdir()
            for entry in _entries(real):
                link(Path(entry), copy / entry.name)


def shadow_cache(cache: Path, copy: Path, without: Collection[str]) -> None:
    """A library adds to its cache, so a folder that is past the limits is left out, not linked."""
    cache = cache.resolve()
    _mirror(cache, copy, {cache / name for name in without}, set(), is_cache=True)


def _mirror(top: Path, copy: Path, left_out: set[Path], ways: set[Path], *, is_cache: bool) -> None:
    """Breadth first, so that the limits fall on what lies deepest."""
    small, room, count = SMALL_CACHED_FILE if is_cache else SMALL_FILE, MOST_COPIED, 0
    copy.parent.mkdir(parents=True, exist_ok=True)
    queue, made = deque([(top, copy)]), dict[Path, Path]()
    while queue:
        folder, target = queue.popleft()
        if folder in made:  # a second link to it, or a circle of links
            link(made[folder], target)
            continue
        is_needed = folder == top or folder in ways
        most = max(0, min(MOST_IN_FOLDER, MOST_ENTRIES - count))
        entries = _entries(folder, None if is_needed else most + 1)
        is_installed = folder.name in _INSTALLED or _IN_ENVIRONMENT & {e.name for e in entries}
        if not is_needed and (len(entries) > most or is_installed or folder in _KERNELS):
            if not is_cache:
                link(folder, target)
            continue
        target.mkdir()
        made[folder] = target
        for entry in entries:
            real = Path(os.path.realpath(entry) if entry.is_symlink() else entry)
            new, count = target / entry.name, count + 1
            if real in left_out or (is_cache and entry.name.endswith((".lock", ".incomplete"))):
                continue
            if entry.is_symlink() and real.is_relative_to(top) and sys.platform != "win32":
                link(copy / real.relative_to(top), new)
            elif os.path.isdir(real):
                queue.append((real, new))
            else:
                room -= _copy_or_link(real, new, min(small, room) if count <= MOST_ENTRIES else -1)


def _copy_or_link(file: Path, new: Path, most: int) -> int:
    """Returns the bytes copied. Code is copied, or `Path(__file__).resolve()` would lead back."""
    with contextlib.suppress(PermissionError, FileNotFoundError):
        if file.is_file() and ((size := file.stat().st_size) <= most or new.suffix == ".py"):
            shutil.copy2(file, new)
            return size
    new.unlink(missing_ok=True)
    link(file, new)
    return 0


def _entries(folder: Path, most: int | None = None) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return list(islice(entries, most))
    return []


def link(source: Path, new: Path) -> None:
    if sys.platform == "win32":  # where a symbolic link needs privileges, and these do not
        import _winapi

        with contextlib.suppress(PermissionError, FileNotFoundError):
            try:
                (_winapi.CreateJunction if source.is_dir() else os.link)(str(source), str(new))
            except OSError:  # it is on another drive
                shutil.copy2(source, new)
    else:
        new.symlink_to(source)


def _walk(folder: Path) -> Iterator[tuple[os.DirEntry[str], bool]]:
    """Each entry, and whether it is a real folder. No link or junction is followed."""
    for entry in _entries(folder):
        is_junction = getattr(entry.stat(follow_symlinks=False), "st_reparse_tag", 0)
        is_folder = entry.is_dir(follow_symlinks=False) and not is_junction
        yield entry, is_folder
        if is_folder:
            yield from _walk(Path(entry))


def listing(root: Path) -> Listing:
    files = ((e.path, e.stat(follow_symlinks=False)) for e, folder in _walk(root) if not folder)
    return {path: (stat.st_mtime_ns, stat.st_size, stat.st_mode) for path, stat in files}


def changes(before: Listing, after: Listing, root: Path, start: Path) -> list[str]:
    """Such as `changed notes.txt` and `created output/ (12 files)`."""
    groups = defaultdict(list)
    for path in sorted({path for path, _ in before.items() ^ after.items()}):
        verb = "created" if path not in before else "changed" if path in after else "deleted"
        if Path(path).is_relative_to(start):
            parts = Path(path).relative_to(start).parts
            groups[verb, parts[0]].append("/".join(parts))
        else:  # by its first folder that does not lead to the working one
            parts, own = Path(path).relative_to(root).parts, start.relative_to(root).parts
            depth = len(os.path.commonprefix([parts, own])) + 1
            groups[verb, "/".join(("", *parts[:depth]))].append("/".join(("", *parts)))
    lines = [
        f"{verb} {top}/ ({len(files)} files)" if files[1:] else f"{verb} {files[0]}"
        for (verb, top), files in groups.items()
    ]
    if (rest := len(lines) - _MOST_LINES) <= 0:
        return lines
    lines.sort(key=lambda line: not line.startswith("deleted"))  # which must not go unlisted
    return [*lines[:_MOST_LINES], f"and {rest} more"]


def remove(scratch: Path) -> None:
    """Not left to TemporaryDirectory, which before Python 3.11.8 can chmod through a link."""
    for entry, is_folder in _walk(scratch):
        if is_folder:
            os.chmod(entry, 0o700)
    shutil.rmtree(scratch, ignore_errors=True)
