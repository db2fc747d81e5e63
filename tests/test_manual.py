"""The manual's length and links, and that its reference is complete."""

import importlib
import re

import pytest
import yaml

import kvlab
from tests.test_examples import PAGES, ROOT

MANUAL = [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]


def documented(page):
    """Returns the names whose docstrings the site puts on a page."""
    return re.findall(r"(?m)^::: (\S+)", page.read_text())


def anchors(page):
    """Returns the anchors that GitHub gives the page's headings."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


def test_the_manual_stays_short():
    words = {x: len(x.read_text().split()) for x in MANUAL if not documented(x)}
    assert sum(words.values()) <= 22_000, {str(x.relative_to(ROOT)): n for x, n in words.items()}


def test_every_link_leads_somewhere():
    for page in MANUAL:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page}: {path}"
            assert not anchor or anchor in anchors(target), f"{page}: {path}#{anchor}"


@pytest.mark.parametrize(
    "module", ["kvlab", "kvlab.attention", "kvlab.retention", "kvlab.kernels_pallas"]
)
def test_the_reference_has_every_public_name(module):
    listed = {name for page in MANUAL for name in documented(page)}
    public = importlib.import_module(module)
    for name in public.__all__:
        is_also_on_top = getattr(public, name) is getattr(kvlab, name, None)
        assert f"{'kvlab' if is_also_on_top else module}.{name}" in listed


def test_the_citation_is_of_this_release():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == kvlab.__version__
