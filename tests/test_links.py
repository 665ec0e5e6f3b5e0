"""Each relative link in the Markdown files leads to a file, and to a heading in it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = "benchmarks", "docs", "examples", "ffi", "notebooks", "tests", "tools"
PAGES = [*ROOT.glob("*.md"), *(page for name in FOLDERS for page in ROOT.glob(f"{name}/**/*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"\]\(.*?\)", "]", prose(page)))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors(target))


@pytest.mark.every_case
def test_every_relative_link_resolves():
    links = [
        (link, page)
        for page in PAGES
        for link in re.findall(r"\]\(([^):\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    ]
    broken = [
        f"{page.relative_to(ROOT)}: {link}" for link, page in links if not resolves(link, page)
    ]
    assert links
    assert not broken, "\n".join(["", *broken])
