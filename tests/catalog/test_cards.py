import pytest

from gpuready.base.errors import UserError
from gpuready.catalog.cards import find_card


@pytest.mark.parametrize(
    ("name", "meant"),
    [("RTX 3060", "RTX 3060 12GB"), ("rtx3060 8 GB", "RTX 3060 8GB"),
     ("RTX 4090 Laptop GPU 16GB", "RTX 4090 16GB"), ("A100 MIG 1g.10gb", "A100 10GB")],
)  # fmt: skip
def test_the_memory_that_is_stated_is_the_one_judged(name, meant):
    card = find_card(name)
    assert (card.name, card.total < int(meant.split()[-1][:-2]) * 2**30) == (meant, True)


def test_a_laptop_card_is_not_taken_for_its_larger_namesake():
    with pytest.raises(UserError, match="how much memory"):
        find_card("NVIDIA GeForce RTX 4090 Laptop GPU")


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("4090", "RTX 4090 24GB"),
        ("rtx4090", "RTX 4090 24GB"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB"),
        ("A100", "A100 40GB"),
        ("a100 80 GB", "A100 80GB"),
        ("GTX 1080 Ti", "GTX 1080 Ti 11GB"),
        ("L40S", "L40S 48GB"),
    ],
)
def test_cards_by_the_names_that_people_use(name, card):
    assert find_card(name).name == card


def test_an_unknown_card_gets_a_suggestion():
    with pytest.raises(UserError, match="RTX 4090"):
        find_card("RTX 40900")
