import os
import time

import pytest

from gpuready.base.errors import UserError
from gpuready.catalog.prices import Offer, read_prices


def test_cards_are_told_apart_by_size_and_form(catalog):
    prices = read_prices("skypilot", may_fetch=True)
    assert prices.offers == {
        ("A100 PCIe 80GB", 1): Offer(1.5, "runpod", 0.7, "runpod"),
        ("RTX 4090 24GB", 1): Offer(0.4, "vast", 0.3, "runpod"),
        ("A100 40GB", 2): Offer(1.4, "vast"),
        ("A100 80GB", 1): Offer(1.1, "vast"),
        ("H100 NVL 94GB", 1): Offer(1.9, "vast"),
        ("A100 40GB", 8): Offer(16, "lambda"),
        ("H100 PCIe 80GB", 1): Offer(3, "lambda"),
    }
    assert (prices.date, prices.problem) == (time.strftime("%Y-%m-%d", time.gmtime()), None)


def test_they_are_fetched_once_a_day_and_only_when_asked_for(catalog, monkeypatch):
    assert read_prices("skypilot", may_fetch=False).offers == {}
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert read_prices("skypilot", may_fetch=True).offers == {}
    assert catalog.asked == []
    monkeypatch.delenv("HF_HUB_OFFLINE")
    fetched = read_prices("skypilot", may_fetch=True)
    assert read_prices("skypilot", may_fetch=True) == fetched
    assert len(catalog.asked) == 3


@pytest.mark.parametrize("page", [None, "<html>Sign in to the network</html>"])
def test_an_old_list_stands_with_its_date_if_no_new_one_comes(catalog, tmp_path, page):
    url = catalog.url + "vast/vms.csv"
    offers = read_prices(url, may_fetch=True).offers
    (cached,) = tmp_path.rglob("prices/*.csv")
    os.utime(cached, (86400, 86400))
    catalog.pages["/vast/vms.csv"] = page
    prices = read_prices(url, may_fetch=True)
    assert (prices.offers, prices.date) == (offers, "1970-01-02")
    assert "could not be fetched" in prices.problem


def test_a_file_needs_only_three_columns(tmp_path):
    (file := tmp_path / "mine.csv").write_text(
        "AcceleratorName,AcceleratorCount,Price\nL4,2,1\nT4\n"
    )
    assert read_prices(str(file), may_fetch=False).offers == {("L4 24GB", 2): Offer(1, "mine.csv")}


@pytest.mark.parametrize("text", [None, "", "card,dollars\nL4,1\n"], ids=range(3))
def test_a_file_that_is_no_price_list_is_refused(tmp_path, text):
    if text is not None:
        (tmp_path / "prices.csv").write_text(text)
    with pytest.raises(UserError, match="cannot be read"):
        read_prices(str(tmp_path / "prices.csv"), may_fetch=False)
