"""The manual's links, anchors and source paths lead to something that exists."""

import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PACKAGES = {path.parent.name for path in ROOT.glob("*/__init__.py")}
OTHER_FOLDERS = {".ci", "csrc", "deploy", "docs", "examples", "proto", "scripts", "tests"}
SOURCE_FOLDERS = PACKAGES | OTHER_FOLDERS

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    """Returns a page without its fenced code, where `#` starts a comment and not a heading."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """Returns the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    counts = Counter(re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in headings)
    return {f"{slug}-{i}" if i else slug for slug, count in counts.items() for i in range(count)}


def relative_links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [target for target in targets if not re.match(r"\w+:", target)]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def expand_braces(path):
    """Expands `a/{b,c}.py` as a shell does."""
    if not (match := re.search(r"\{([^{}]*)\}", path)):
        return [path]
    before, after = path[: match.start()], path[match.end() :]
    return [each for part in match[1].split(",") for each in expand_braces(before + part + after)]


def source_paths(page):
    """Returns the words of inline code that start in one of the repository's folders."""
    words = " ".join(re.findall(r"`([^`]+)`", prose(page))).split()
    paths = [word.partition(":")[0] for word in words if "/" in word]
    ours = [path for path in paths if path.partition("/")[0] in SOURCE_FOLDERS]
    return [each for path in ours for each in expand_braces(path)]


@each_page
def test_every_relative_link_resolves(page):
    assert [link for link in relative_links(page) if not resolves(link, page)] == []


@each_page
def test_every_source_path_exists(page):
    assert [path for path in source_paths(page) if not any(ROOT.glob(path))] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / link.partition("#")[0] for link in relative_links(index)}
    assert set(index.parent.glob("*.md")) - listed == {index}


def test_every_runbook_of_an_alert_resolves():
    alerts = (ROOT / "deploy/helm/baton/files/alerts.yaml").read_text()
    runbooks = re.findall(r"runbook_url: (\S+)", alerts)
    assert len(runbooks) == alerts.count("- alert:")
    assert [url for url in runbooks if not resolves(url, ROOT / "README.md")] == []
