"""The cards on which a run fits, each with its settings, memory, time and cost."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpuready.base.console import size
from gpuready.catalog.cards import CARDS, model_of
from gpuready.catalog.prices import Offer, Prices
from gpuready.machine.gpu import Gpu
from gpuready.plan.estimate.pace import TimeEstimate, dollars, duration, rounded
from gpuready.plan.estimate.published import speeds_of
from gpuready.plan.peak import Estimate
from gpuready.report.terminal import table

_OFTEN_RENTED = (
    "T4", "L4", "A10G", "RTX 3090", "RTX 4090", "RTX 5090", "L40S", "RTX A6000", "A100", "H100",
    "H200", "B200",
)  # fmt: skip


def cards_to_try(prices: Prices) -> list[Gpu]:
    priced = {name for name, _ in prices.offers}
    return [
        card
        for card in CARDS
        if model_of(card) in _OFTEN_RENTED or (card.name in priced and speeds_of(card))
    ]


@dataclass(frozen=True)
class Choice:
    card: Gpu
    gpus: int
    method: str
    settings: Mapping[str, object]  # in the trainer's own keys
    memory: Estimate
    time: TimeEstimate | None
    offer: Offer | None

    @property
    def cards(self) -> str:
        return (f"{self.gpus}x " if self.gpus > 1 else "") + self.card.name

    def cost(self, *, spot: bool = False) -> float | None:
        price = (self.offer.spot if spot else self.offer.price) if self.offer else None
        return price * self.time.seconds / 3600 if price is not None and self.time else None

    def to_json(self) -> dict[str, Any]:
        time, offer, free = self.time, self.offer, self.card.total or 0
        costs = (self.cost(), self.cost(spot=True))
        cost, spot_cost = (None if each is None else rounded(each) for each in costs)
        return {
            "card": self.card.name,
            "gpus": self.gpus,
            "method": self.method,
            "settings": dict(self.settings),
            "memory": self.memory.total(free),
            "available": free,
            "seconds": time and rounded(time.seconds),
            "range": time and [rounded(bound) for bound in time.range],
            "cost": cost,
            "spot_cost": spot_cost,
            "price": offer and offer.price,
            "spot_price": offer and offer.spot,
            "cloud": offer and offer.cloud,
            "spot_cloud": offer and offer.spot_cloud,
        }


def cheapest_first(choices: Iterable[Choice]) -> list[Choice]:
    """Of those without a price, the least memory comes first, since rent tends to follow it."""

    def rank(choice: Choice) -> tuple[float, int, float]:
        cost, seconds = choice.cost(), choice.time.seconds if choice.time else math.inf
        return math.inf if cost is None else cost, choice.gpus * (choice.card.total or 0), seconds

    return sorted(choices, key=rank)


def as_table(choices: Sequence[Choice], settings: Sequence[str]) -> str:
    """`settings` has a few words for each."""
    columns = {
        "card": [choice.cards for choice in choices],
        "settings": settings,
        "memory": [size(choice.memory.total(choice.card.total or 0)) for choice in choices],
        "time": [duration(choice.time.seconds) if choice.time else "unknown" for choice in choices],
    }
    for name, is_spot in (("cost", False), ("spot", True)):
        costs = (choice.cost(spot=is_spot) for choice in choices)
        columns[name] = [
            "" if cost is None else dollars(cost).replace("under ", "<") for cost in costs
        ]
    columns["at"] = [choice.offer.cloud[:12] if choice.offer else "" for choice in choices]
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return table(list(zip(*columns.values(), strict=True)), list(columns))


def price_note(prices: Prices) -> str:
    dated = f"Prices are as of {prices.date}." if prices.date else ""
    problem = prices.problem and f"{prices.problem[0].upper()}{prices.problem[1:]}."
    return " ".join(filter(None, (dated, problem)))


def to_json(choices: Sequence[Choice], prices: Prices) -> dict[str, object]:
    return {
        "options": [choice.to_json() for choice in choices],
        "prices": {"date": prices.date, "problem": prices.problem},
    }
