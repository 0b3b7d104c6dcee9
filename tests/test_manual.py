"""The manual's links lead somewhere, and its commands use flags that exist."""

import re
from pathlib import Path

import pytest

from gpuready.base.commands import FLAGS_OF
from gpuready.tasks import collection

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]

pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []


def test_commands_use_flags_that_exist(page):
    names = "|".join(collection().task_names)
    unknown = []
    for name, rest in re.findall(rf"(?:gpuready|invoke) ({names}) ([^`#|\n]*)", page.read_text()):
        flags = re.findall(r" --([\w-]+)", f" {rest}".partition(" -- ")[0])
        known = {"help", *(flag.replace("_", "-") for flag in FLAGS_OF[name])}
        unknown += [f"{name} --{flag}" for flag in flags if flag not in known]
    assert unknown == []
