"""Checkpoints as transformers' Trainer writes them, alone or with DeepSpeed or FSDP."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gpuready.base.commands import short_path
from gpuready.base.console import say
from gpuready.base.files import numbered_folder
from gpuready.model.errors import Damaged
from gpuready.model.weights import pickled_files, read_json, read_range, read_weights, weight_files

# Our files in another trainer's output folder. Trainer pushes no such name to the Hub.
OURS = "_gpuready"
_STATE = "trainer_state.json"
_ZIP_START, _ZIP_END, _ZIP_END_SIZE = b"PK\3\4", b"PK\5\6", 22


class Checkpoint(msgspec.Struct):
    global_step: int
    max_steps: int = 0  # of the run that wrote it
    num_train_epochs: float = 0
    save_steps: float | None = None
    has_optimizer: bool = True


def checkpoints_in(folder: Path) -> list[Path]:
    """Newest first, whole or not."""
    found = (p for p in folder.glob("checkpoint-*") if re.fullmatch("checkpoint-[0-9]+", p.name))
    return sorted(filter(Path.is_dir, found), key=lambda p: -int(p.name.partition("-")[2]))


def newest_whole(folder: Path) -> tuple[Path, Checkpoint] | None:
    """For whichever library saved it."""
    for path in checkpoints_in(folder):
        signs = {"deepspeed": "global_step*", "fsdp": "pytorch_model_fsdp*"}
        library = next((name for name, sign in signs.items() if any(path.glob(sign))), None)
        with contextlib.suppress(Damaged):
            return path, read_checkpoint(path, library)
    return None


def to_resume(folder: Path) -> Path | None:
    """The newest whole one. With none, a run starts again only if its first was never finished."""
    whole, present = newest_whole(folder), checkpoints_in(folder)
    if whole or not present:
        return whole[0] if whole else None
    return present[0] if present[1:] or (present[0] / _STATE).exists() else None


def set_aside(folder: Path, checkpoints: Sequence[Path], name: str = "previous") -> Path | None:
    if not checkpoints:
        return None
    (folder / OURS).mkdir(exist_ok=True)
    aside = numbered_folder(folder / OURS / name)
    for path in checkpoints:
        path.rename(aside / path.name)
    return aside


def set_aside_torn(folder: Path, whole: Path | None) -> None:
    """The trainer would count those that are newer, and might delete a whole one in their place."""
    present = checkpoints_in(folder)
    torn = present[: present.index(whole)] if whole in present else [] if whole else present
    if aside := set_aside(folder, torn, "torn"):
        say(f"{', '.join(path.name for path in torn)}: not whole, and now in {short_path(aside)}.")


def read_checkpoint(folder: Path, library: str | None) -> Checkpoint:
    """Raises Damaged unless a run that is sharded by this library can go on from it."""
    _require(folder)
    _require(folder / _STATE)
    try:
        checkpoint = msgspec.convert(read_json(folder / _STATE), Checkpoint)
    except msgspec.ValidationError as error:
        raise Damaged(f"{short_path(folder / _STATE)} is damaged: {error}") from error
    random_states = list(folder.glob("rng_state*.pth"))
    if library == "deepspeed":
        files = _deepspeed_files(folder, ranks=len(random_states))
    else:
        files = _weights(folder, library)
        optimizer = [path for path in folder.glob("optimizer*") if path.is_dir() or path.suffix]
        # save_only_model writes none of the three, so a checkpoint with only some is torn.
        checkpoint.has_optimizer = bool(optimizer or random_states)
        if checkpoint.has_optimizer and any(folder.glob("global_step*")):
            checkpoint.has_optimizer, random_states = False, []  # only DeepSpeed can load it
        elif checkpoint.has_optimizer or (folder / "scheduler.pt").exists():
            files += [*(optimizer or [folder / "optimizer.pt"]), folder / "scheduler.pt"]
    for file in (*files, *random_states):
        _require_whole(file)
    return checkpoint


def _weights(folder: Path, library: str | None) -> list[Path]:
    if of_fsdp := list(folder.glob("pytorch_model_fsdp*")):
        if library != "fsdp":
            raise Damaged(f"{short_path(folder)} was saved by FSDP, which this run does not use")
        return of_fsdp
    adapters = [*folder.glob("adapter_model.*"), *folder.glob("*/adapter_model.*")]
    usual = "adapter_model" if (folder / "adapter_config.json").exists() else "model"
    found = weight_files(folder) or pickled_files(folder) or adapters
    return found or [folder / f"{usual}.safetensors"]


def _deepspeed_files(folder: Path, ranks: int) -> list[Path]:
    if not any(folder.glob("global_step*")):
        raise Damaged(f"{short_path(folder)} has no global_step folder, which DeepSpeed needs")
    _require(folder / "latest")
    states = folder / (folder / "latest").read_text(encoding="utf-8", errors="replace").strip()
    models, optimizers = (list(states.glob(f"*{kind}_states.pt")) for kind in ("model", "optim"))
    # With ZeRO each rank writes its part of the optimizer, and with ZeRO-3 of the model too.
    in_parts = [path for path in models if path.name.startswith("zero_pp_rank")]
    if not models or 0 < len(optimizers) < ranks or 0 < len(in_parts) < ranks:
        raise Damaged(f"{short_path(states)} lacks the states of some ranks")
    return [*models, *optimizers, *folder.glob("scheduler.pt")]


def _require(path: Path) -> None:
    if not path.exists():
        raise Damaged(f"{short_path(path)} is missing")


def _require_whole(path: Path) -> None:
    _require(path)
    if path.is_dir():  # a sharded state dict, whose list of parts is written last
        _require_whole(listing := path / ".metadata")
        for name in sorted(set(re.findall(rb"__\d+_\d+\.distcp", listing.read_bytes()))):
            _require_whole(path / name.decode())
    elif path.suffix == ".safetensors":
        read_weights([path])
    else:  # torch.save writes a zip archive
        size = path.stat().st_size
        tail = read_range(path, max(size - _ZIP_END_SIZE, 0), size)
        is_cut = read_range(path, 0, 4) == _ZIP_START and not tail.startswith(_ZIP_END)
        if is_cut or (not size and path.suffix != ".distcp"):  # a rank may have nothing to save
            raise Damaged(f"{short_path(path)} is cut short")
