"""What can be wrong with a row or a dataset, and what the trainer then does."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from gpuready.base.errors import UserError
from gpuready.findings import Place


class Effect(Enum):
    STOPS = auto()  # the trainer raises
    DROPS = auto()  # it leaves the row out and carries on
    SPOILS = auto()  # it keeps a row that teaches nothing, or the wrong thing
    CUTS = auto()
    NONE = auto()  # the row trains, but could be better

    @property
    def loses_row(self) -> bool:
        return self in (Effect.DROPS, Effect.SPOILS)


@dataclass(eq=False)
class Fault(Exception):
    code: str
    reason: str = ""
    fix: str = "correct those rows"
    where: tuple[Place, ...] = ()  # the setting to change, if any
    effect: Effect = Effect.STOPS


class Unchecked(UserError):
    """The data may be sound, but we cannot tell."""


class Offline(Unchecked):
    """Only because `--quick` uses no network."""


TOO_LONG = {effect: Fault("data.truncated", effect=effect) for effect in Effect}
