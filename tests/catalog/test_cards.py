import pytest

from gpuready.base.errors import UserError
from gpuready.catalog.cards import CARDS, find_card


@pytest.mark.parametrize(
    ("name", "meant"),
    [("RTX 3060", "RTX 3060 12GB"), ("rtx3060 8 GB", "RTX 3060 8GB"),
     ("RTX 4090 Laptop GPU 16GB", "RTX 4090 16GB"), ("A100 MIG 1g.10gb", "A100 10GB")],
)  # fmt: skip
def test_the_memory_that_is_stated_is_the_one_judged(name, meant):
    card = find_card(name)
    assert (card.name, card.total < int(meant.split()[-1][:-2]) * 2**30) == (meant, True)


@pytest.mark.parametrize("name", ["GeForce RTX 4090 Laptop GPU", "RTX 5090 D v2", "NVIDIA A10-4Q"])
def test_a_variant_is_not_taken_for_its_larger_namesake(name):
    with pytest.raises(UserError, match="how much memory"):
        find_card(name)


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("4090", "RTX 4090 24GB"),
        ("rtx4090", "RTX 4090 24GB"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB"),
        ("A100", "A100 40GB"),
        ("a100 80 GB", "A100 80GB"),
        ("GTX 1080 Ti", "GTX 1080 Ti 11GB"),
        ("NVIDIA GeForce RTX 3060 Ti", "RTX 3060 Ti 8GB"),
        ("3060ti", "RTX 3060 Ti 8GB"),
        ("RTX 4070 Ti SUPER", "RTX 4070 Ti Super 16GB"),
        ("L40S", "L40S 48GB"),
        ("NVIDIA GH200 480GB", "GH200 96GB"),
        ("GH200 120GB", "GH200 96GB"),
        ("NVIDIA GH200 144G HBM3e", "GH200 144GB"),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe 80GB"),
        ("NVIDIA H100 80GB HBM3", "H100 80GB"),
        ("H100 PCIe", "H100 PCIe 80GB"),
        ("RTXA6000", "RTX A6000 48GB"),
        ("RTXPRO6000WS", "RTX PRO 6000 96GB"),
    ],
)
def test_cards_by_the_names_that_people_use(name, card):
    assert find_card(name).name == card


def test_a_card_is_found_by_its_own_name():
    assert [find_card(card.name) for card in CARDS] == list(CARDS)


@pytest.mark.parametrize(
    ("name", "gib"), [("L40", 44.4), ("L4", 22.0), ("T4", 14.6), ("A100 80GB", 79.1)]
)
def test_a_card_has_the_memory_that_torch_reports(name, gib):
    assert find_card(name).total / 2**30 == pytest.approx(gib, abs=0.06)


def test_an_unknown_card_gets_a_suggestion():
    with pytest.raises(UserError, match="RTX 4090"):
        find_card("RTX 40900")
