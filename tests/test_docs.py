"""The README and docs/ agree with the repository: generated tables, links, anchors, paths and names."""

import re
from pathlib import Path

import pytest

from scripts import write_performance_doc
from scripts.write_options_doc import PAGE, updated

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE_FOLDERS = "hybridserve|models|pallas_kernels|scripts|tests|docs"

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page: Path) -> str:
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def relative_links(page: Path) -> list[tuple[str, Path, str]]:
    """Each link's text, the file that it leads to, and its anchor."""
    return [
        (text, (page.parent / path).resolve() if path else page, anchor)
        for text, path, anchor in re.findall(r"\[([^\[\]]*)\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    ]


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_to_files_and_headings_that_exist(page):
    broken = [
        f"{target}#{anchor}"
        for _, target, anchor in relative_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


@every_page
def test_source_paths_exist(page):
    """A path with a placeholder, such as NAME, is checked up to that. `engine/core.py` is in the package."""
    text = page.read_text()
    paths = re.findall(rf"(?:^|[`\s])((?:{SOURCE_FOLDERS})/[a-z0-9_./-]*)", text)
    paths += re.findall(r"`([a-z_]+/[a-z0-9_/]+\.py)`", text)
    folders = ROOT, ROOT / "hybridserve"
    assert not [path for path in paths if not any((each / path.rstrip(".")).exists() for each in folders)]


@every_page
def test_modules_to_run_or_import_exist(page):
    names = re.findall(r"(?:-m|import|from) ((?:scripts|hybridserve)(?:\.\w+)+)", page.read_text())
    paths = [ROOT / name.replace(".", "/") for name in names]
    assert not [path for path in paths if not (path.is_dir() or path.with_suffix(".py").exists())]


@every_page
def test_a_name_that_links_to_a_source_file_is_defined_there(page):
    missing = [
        f"{name} in {target}"
        for text, target, _ in relative_links(page)
        if target.suffix == ".py" and target.exists() and re.fullmatch(r"`[\w.]+(?<!\.py)`", text)
        for name in text.strip("`").split(".")
        if not re.search(rf"(def|class|type) {name}\b|^ *{name}(:| =)", target.read_text(), re.MULTILINE)
    ]
    assert not missing


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {target for _, target, _ in relative_links(ROOT / "README.md")}


def test_the_options_page_matches_the_definitions():
    page = PAGE.read_text()
    assert "| `max_num_seqs` |" in page and "| `top_p` |" in page
    assert page == updated(page), "run: python -m scripts.write_options_doc"


def test_the_performance_page_has_every_benchmarks_figures():
    blocks = re.findall(r"<!-- (\S+) -->(.*?)<!-- end -->", write_performance_doc.PAGE.read_text(), re.DOTALL)
    commands = {name: re.findall(r"From `python -m (.+?)`", body) for name, body in blocks}
    assert commands == {name: [command] for name, command in write_performance_doc.SECTIONS.items()}
