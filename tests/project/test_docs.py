"""Each page's Python examples run in order, in one namespace, and its links lead somewhere."""

import importlib
import re

import pytest
from support import CONFLICT, ROOT

import safe_ops
from safe_ops._torch import patches

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES}


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLES[page]], ids=lambda page: page.name)
def test_the_examples_run(page):
    if any("torchvision" in example for example in EXAMPLES[page]):
        pytest.importorskip("torchvision")
    namespace = {"__name__": "example"}
    for index, example in enumerate(EXAMPLES[page]):
        exec(compile(example, f"{page.name}, example {index + 1}", "exec"), namespace)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text())]
    assert links
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {link}"


def test_the_readme_opens_with_a_failure_and_its_cure():
    failure, cure = re.findall(r"^```py\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
    with pytest.raises(RuntimeError, match=CONFLICT):
        exec(failure, {})
    exec(cure + failure, {"safe_ops": safe_ops})


def test_every_replaced_attribute_is_documented():
    names = [place[-1] for name, place in vars(patches).items() if name.isupper()]
    table = (ROOT / "docs" / "architecture.md").read_text().partition("## Every patch")[2]
    assert names and [name for name in names if f"{name}`" not in table] == []


def test_the_published_tables_are_made_from_the_stored_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    publish = importlib.import_module("publish")
    shown = {name for page in publish.PAGES for name in re.findall(r"<!-- (?!end)(.*?) -->", page.read_text())}
    assert shown == set(publish.tables())
    assert all(publish.rendered(page) == page.read_text() for page in publish.PAGES)
