"""The flags that `watch` and `train` share: a budget, retries, and when a run is of no more use."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuready.base.errors import UserError
from gpuready.tasks.common import whole_number

if TYPE_CHECKING:
    from gpuready.diagnosis.supervisor import Policy

HELP: dict[str, Any] = {
    "max_hours": "End the run within this time from now, early enough for it to save.",
    "max_cost": "The same, in dollars. It needs --price.",
    "price": "What the machine costs for an hour.",
    "retries": "Resume this many times after a cause that may pass, such as a lost connection.",
    "stall_minutes": "End a run that is silent and idle for this long.",
    "log": "Append the output to this file.",
}
KEEP_GOING = "Do not end a run whose loss has been NaN for 20 logged steps."


def read_policy(given: Mapping[str, str | None], keep_going: bool) -> Policy:
    from gpuready.diagnosis.budget import Budget
    from gpuready.diagnosis.supervisor import Policy

    flags = {name.replace("_", "-"): text for name in HELP if (text := given.get(name)) is not None}
    hours, cost, price, stall = (
        _positive(name, flags[name]) if name in flags else None
        for name in ("max-hours", "max-cost", "price", "stall-minutes")
    )
    if cost and not price:
        raise UserError("--max-cost needs the machine's price", "add --price, in dollars an hour")
    most = min(filter(None, (hours, cost and price and cost / price)), default=None)
    return Policy(
        budget=Budget(most and most * 3600, price),
        retries=whole_number("retries", flags.get("retries", "0"), minimum=0),
        stall_minutes=stall,
        keep_going=keep_going,
        log=Path(flags["log"]).expanduser() if flags.get("log") else None,
        flags=(
            *(w for n, text in flags.items() for w in (f"--{n}", text)),
            *["--keep-going"] * keep_going,
        ),
    )


def _positive(flag: str, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < 1e6:
        raise UserError(f"--{flag} cannot be {text!r:.80}", "use a number above 0, such as 20")
    return number
