"""How far a repair has got, which the preflight must know without the machinery for one."""

from __future__ import annotations

import enum
from pathlib import Path

REPAIR_FOLDER = ".gpuready-repair"


class Phase(enum.Enum):
    SETTING_ASIDE = "setting-aside"
    INSTALLING = "installing"
    VERIFYING = "verifying"
    DONE = "done"
    # On the way back:
    REMOVING = "removing"
    RESTORING = "restoring"


def read_phase(folder: Path) -> Phase | None:
    """None until a file of the environment is about to move."""
    try:
        return Phase((folder / "phase").read_text(encoding="utf-8"))
    except FileNotFoundError:
        return None
