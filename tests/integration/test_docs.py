"""The documentation's links resolve, and its API reference is current."""

import re
import runpy

import pytest

from tests.support.helpers import REPOSITORY_ROOT

PAGES = sorted(
    path
    for pattern in ("*.md", "docs/*.md", "datasets/README.md")
    for path in REPOSITORY_ROOT.glob(pattern)
)


def read_prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", read_prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY_ROOT)))
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


@pytest.mark.slow
def test_api_reference_matches_docstrings():
    generator = runpy.run_path(str(REPOSITORY_ROOT / "tools/generate_api_reference.py"))
    committed = (REPOSITORY_ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert committed == generator["generate_reference"]() + "\n", "run `make docs`"
