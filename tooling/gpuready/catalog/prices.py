"""What cards cost to rent, from lists in the form of SkyPilot's public catalog. We ship none."""

from __future__ import annotations

import contextlib
import csv
import functools
import http.client
import math
import os
import re
import time
import urllib.request
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from gpuready.base import system
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write, fingerprint
from gpuready.catalog.cards import CARDS, find_card, model_of, nominal_gb
from gpuready.machine.gpu import Gpu

CATALOG = "https://raw.githubusercontent.com/skypilot-org/skypilot-catalog/master/catalogs/v8/"
_CLOUDS = ("runpod", "vast", "lambda")  # those of it that rent single cards by the hour
_COLUMNS = ("AcceleratorName", "AcceleratorCount", "Price")
_FRESH_SECONDS, _TIMEOUT, _MOST_BYTES = 24 * 3600, 10, 2**26


@dataclass(frozen=True)
class Offer:
    """Dollars an hour for all its cards, on demand."""

    price: float
    cloud: str
    spot: float | None = None
    spot_cloud: str | None = None

    def describe(self) -> str:
        return f"${self.price:.2f} an hour ({self.cloud})"


@dataclass(frozen=True)
class Prices:
    offers: Mapping[tuple[str, int], Offer]  # the cheapest, by the card's name and number
    date: str | None = None  # of the oldest list
    problem: str | None = None  # why some or all are missing, or old

    def of(self, card: Gpu, count: int) -> Offer | None:
        return self.offers.get((card.name, count))


class _List(NamedTuple):
    cloud: str
    file: Path | None
    problem: str | None = None


def read_prices(source: str | None, *, may_fetch: bool) -> Prices:
    """`source` is a file or a URL, or a folder of clouds that each have a vms.csv."""
    is_named = source not in (None, "skypilot")
    source = source or os.environ.get("GPUREADY_PRICES") or "skypilot"
    if source == "none":
        return Prices({})
    if source == "skypilot":
        source = CATALOG
        may_fetch &= os.environ.get("HF_HUB_OFFLINE", "").lower() not in ("1", "true", "yes", "on")
    lists = _lists(source, may_fetch)
    offers: dict[tuple[str, int], Offer] = {}
    times, problems = [], [each.problem for each in lists if each.problem]
    for cloud, file, _ in lists:
        if file:
            try:
                for key, offer in _offers(cloud, file.read_bytes()):
                    offers[key] = _cheaper(offers.get(key, offer), offer)
                times.append(file.stat().st_mtime)
            except (OSError, ValueError) as error:
                reason = getattr(error, "strerror", None) or error
                problems.append(f"the prices in {source} cannot be read: {reason}")
                if is_named:
                    fix = f"name a CSV file with the columns {', '.join(_COLUMNS)}"
                    raise UserError(problems[-1], fix) from error
    date = time.strftime("%Y-%m-%d", time.gmtime(min(times))) if times else None
    return Prices(offers, date, next(iter(problems), None))


def _lists(source: str, may_fetch: bool) -> list[_List]:
    if not re.match("https?://", source):
        path = Path(source).expanduser()
        files = sorted(path.glob("*/vms.csv")) if path.is_dir() else []
        return [_List(_cloud(file), file) for file in files or [path]]
    urls = [f"{source}{cloud}/vms.csv" for cloud in _CLOUDS] if source.endswith("/") else [source]
    with ThreadPoolExecutor() as pool:
        return list(pool.map(functools.partial(_cached, may_fetch=may_fetch), urls))


def _cloud(path: Path) -> str:
    return path.parent.name if path.stem == "vms" and path.parent.name else path.name


def _cached(url: str, may_fetch: bool) -> _List:
    """A day's old list is fetched again, and is kept if that fails."""
    file, problem = system.cache_folder() / "prices" / f"{fingerprint(url)}.csv", None
    cloud = "the list"
    try:
        parts = urlsplit(url)
        cloud = _cloud(Path(parts.path)) or cloud
        if may_fetch and not (
            file.exists() and time.time() - file.stat().st_mtime < _FRESH_SECONDS
        ):
            with urllib.request.urlopen(url, timeout=_TIMEOUT) as response:
                content = response.read(_MOST_BYTES + 1)
                if response.length or len(content) > _MOST_BYTES:
                    raise ValueError("it is cut short or too large")
            next(_offers(cloud, content), None)  # a portal's page must not replace a good list
            file.parent.mkdir(parents=True, exist_ok=True)
            atomic_write(file, content)
    except (OSError, ValueError, http.client.HTTPException) as error:
        problem = f"the prices of {cloud} could not be fetched: {getattr(error, 'reason', error)}"
    return _List(cloud, file if file.exists() else None, problem)


def _offers(cloud: str, content: bytes) -> Iterator[tuple[tuple[str, int], Offer]]:
    rows = csv.DictReader(content.decode("utf-8-sig", "replace").splitlines(), restval="")
    try:
        if missing := [name for name in _COLUMNS if name not in (rows.fieldnames or ())]:
            raise ValueError(f"it has no column {missing[0]}")
        for row in rows:
            count, price = _positive(row["AcceleratorCount"]), _positive(row["Price"])
            if not (count and price and count.is_integer()):
                continue
            described = (row.get("InstanceType", ""), row.get("GpuInfo", ""))
            if card := _card(row["AcceleratorName"], int(count), *described):
                spot = _positive(row.get("SpotPrice", ""))  # Vast writes 0 for none
                yield (card.name, int(count)), Offer(price, cloud, spot, cloud if spot else None)
    except csv.Error as error:
        raise ValueError(error) from error


def _positive(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        return number if 0 < (number := float(text)) < math.inf else None
    return None


def _cheaper(one: Offer, other: Offer) -> Offer:
    spot = min(one, other, key=lambda offer: offer.spot or math.inf)
    best = min(one, other, key=lambda offer: offer.price)
    return replace(best, spot=spot.spot, spot_cloud=spot.spot_cloud)


@functools.cache
def _card(name: str, count: int, instance: str, info: str) -> Gpu | None:
    """One name can stand for several forms and sizes, which the other columns tell apart."""
    forms = re.findall("pcie|nvl(?!ink)", f"{instance} {info}".lower())
    try:
        card = find_card(" ".join([name, *forms]))
    except UserError:
        return None
    stated = re.search(r"SizeInMiB\W+(\d+)", info)
    if not stated or re.search(r"\dGB", name, re.IGNORECASE):
        return card
    # Some clouds give it for one card and some for all, and RunPod gives gigabytes.
    gb = int(stated[1]) / (1024 if int(stated[1]) > 2048 else 1)
    sizes = (each for each in CARDS if model_of(each) == model_of(card))
    return next(
        (c for c in sizes if any(0.9 < gb / n / nominal_gb(c) < 1.1 for n in (1, count))), None
    )
