import json
import random
from collections import ChainMap

import pytest
import yaml

from gpuready.recipe.document import Unreadable, dotted, parse

NESTED = """\
base: &base
  r: 8
datasets:
  - path: a
    fields: {x: 1}
  - <<: *base
    path: b
"""


def test_every_key_and_item_has_its_line():
    document = parse(NESTED)
    assert document.value == yaml.safe_load(NESTED)
    assert {dotted(path): line for path, line in document.lines.items()} == {
        "base": 1, "base.r": 2, "datasets": 3, "datasets[0]": 4, "datasets[0].path": 4,
        "datasets[0].fields": 5, "datasets[0].fields.x": 5, "datasets[1]": 6, "datasets[1].r": 2,
        "datasets[1].path": 7,
    }  # fmt: skip
    assert (document.line("datasets", 1, "absent"), document.line("absent")) == (6, None)


@pytest.mark.parametrize("seed", range(20))
def test_own_keys_win_and_then_the_first_of_a_merge_list(seed):
    chance, text, expected = random.Random(seed), "m0: &m0 {a: 0}\n", {"m0": {"a": 0}}
    for number in range(1, 6):
        own = dict.fromkeys(chance.sample("abcde", chance.randint(0, 3)), number)
        sources = chance.choices(list(expected), k=chance.randint(0, 3))
        pairs = [f"{key}: {number}" for key in own]
        pairs.insert(chance.randint(0, len(own)), f"<<: [{', '.join(f'*{s}' for s in sources)}]")
        text += f"m{number}: &m{number} {{{', '.join(pairs)}}}\n"
        expected[f"m{number}"] = dict(ChainMap(own, *map(expected.get, sources)))
    assert (parse(text).value, parse(text).problems) == (expected, ())


def test_a_billion_merges_of_one_key_are_that_key():
    lines = (f"a{n}: &a{n} {{{', '.join([f'<<: *a{n - 1}'] * 9)}}}" for n in range(1, 11))
    assert parse("\n".join(["a0: &a0 {r: 8}", *lines])).value["a10"] == {"r": 8}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: &a\n  <<: {<<: *a}", "includes itself"),
        ("a: {<<: 3}", "only merge mappings"),
        ("a: {<<: [[{b: 1}]]}", "only merge mappings"),
        ("- &a0 x\n" + "".join(f"- &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)), "20,000"),
        ("- &a0 x\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(99)), "50 levels"),
        ("[" * 900, "50 levels"),
        ("a: 1\n---\nb: 2", "second document"),
        (r'a: "\UFFFFFFFF"', ""),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_read_is_refused_with_its_cause(text, words):
    with pytest.raises(Unreadable, match=words or "."):
        parse(text)


def test_a_no_break_space_within_text_is_kept():
    assert parse("a: |\n  \xa0b:\xa0c\n").value == {"a": "\xa0b:\xa0c\n"}


@pytest.mark.parametrize(
    "value",
    ["9" * 5000, "9" * 20, "!!binary eA==", "!!set {a}", "!x y", r'"\0"', r'"\ud800"', "&b [*b]"],
    ids=lambda value: value[:20],
)
def test_a_bad_value_leaves_the_rest_readable(value):
    document = parse(f"good: 1\nbad: {value}\n")
    ((kind, path, line, *_),) = document.problems
    assert (kind, path[0], line, document.value["good"]) == ("bad-value", "bad", 2, 1)


def test_json_is_read_as_json():
    content = {"name": "\U0001f600", "rate": 1e-05, "steps": [1, None, True]}
    assert parse(json.dumps(content)).value == content
