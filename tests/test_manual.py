"""The manual stays short, and whatever points into it resolves."""

import ast
import re

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_it_has_at_most_28000_words():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 28_000


def test_every_relative_link_and_anchor_resolves():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([^):\s]+)\)", prose(page))
    ]
    assert links
    assert [(page.name, link) for page, link in links if not resolves(page, link)] == []


def test_every_page_that_the_source_names_exists():
    named = {
        page
        for folder in ("orchestrator", "conf", "experiments", "scripts")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".yaml", ".sbatch")
        for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())
    }
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_every_path_and_name_on_the_architecture_page_exists():
    package = ROOT / "orchestrator"
    quoted = set(re.findall(r"`([\w./]+)`", prose(ROOT / "docs" / "architecture.md")))
    nodes = [
        node for file in package.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))
    ]
    known = {node.name for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    known |= {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
    texts = {str(node.value) for node in nodes if isinstance(node, ast.Constant)}
    known |= {text for text in texts if text.endswith((".json", ".jsonl"))}
    paths = {word for word in quoted if (package / word).exists() or (ROOT / word).exists()}
    assert paths
    assert quoted - paths - known == set()
