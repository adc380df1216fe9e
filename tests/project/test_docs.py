"""Each page's Python examples run in order, in one namespace, and its links lead somewhere. The manual stays short."""

import importlib
import re
import runpy
import textwrap

import pytest
from support import CONFLICT, ROOT

import safe_ops
from safe_ops._tools import cli
from safe_ops._torch import patches

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES}
README = ROOT / "README.md"
MOST_WORDS = 8000


def listed_in(page):
    return [ROOT / path for path in re.findall(r"^\| \[[^]]+\]\((docs/\S+\.md)\) \|", page.read_text(), re.M)]


USERS_PAGES = [README, *listed_in(README)]


def test_every_page_is_listed_once_for_users_or_for_maintainers():
    assert sorted(listed_in(README) + listed_in(ROOT / "CONTRIBUTING.md")) == sorted((ROOT / "docs").glob("*.md"))


def test_the_users_pages_are_short():
    words = {page.name: len(page.read_text().split()) for page in USERS_PAGES}  # as `wc -w` counts them
    assert sum(words.values()) <= MOST_WORDS, words


@pytest.mark.parametrize("page", USERS_PAGES, ids=lambda page: page.name)
def test_no_example_is_fenced_so_that_it_would_not_run(page):
    openings = re.findall(r"^ *```.*", page.read_text(), re.M)[::2]
    unusual = [fence for fence in openings if fence != "```python" and fence.strip() not in ("```sh", "```text")]
    assert unusual == (["```py"] * 2 if page == README else [])  # the failure and its cure


def test_the_commands_have_the_options_that_are_shown(capsys):
    text = "".join(page.read_text() for page in USERS_PAGES)
    calls = set(re.findall(r"-m safe_ops ([a-z]+)([^`#\n]*)", text))
    assert calls
    for command, arguments in calls:
        with pytest.raises(SystemExit, match="0"):
            cli.main([command, "--help"])
        known = re.findall(r"--[\w-]+", capsys.readouterr().out)
        assert set(re.findall(r"--[\w-]+", arguments)) <= set(known), command


def test_explain_prints_what_its_page_shows(tmp_path, monkeypatch, capsys):
    page = ROOT / "docs" / "in-place-error.md"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(EXAMPLES[page][0])
    runpy.run_path(str(tmp_path / "train.py"))
    shown = re.search(r"^```text\n(.*?)^```", page.read_text(), re.M | re.S)[1]
    assert textwrap.indent(shown, "   ") in capsys.readouterr().err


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


def test_the_readme_shows_a_failure_and_its_cure():
    failure, cure = re.findall(r"^```py\n(.*?)^```", README.read_text(), re.M | re.S)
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
