"""Gathers the site's pages in a new folder, for Sphinx: `python docs/site/collect.py FOLDER`.

The Markdown is written to be read in a clone, so all that only the site needs is added here: the
table of contents, a page for each function, and a page for each file of code that is linked to.
A page keeps its path and its line numbers, so Sphinx's errors point to the right place.
"""

import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import docstrings
import schedules

ROOT = Path(__file__).resolve().parents[2]
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")  # The path in a link that is no URL.
OUTSIDE_SIDEBAR = "---\norphan: true\n---\n"
OUTSIDE_SEARCH = "---\nno-search: true\n---\n"


def find(*patterns: str) -> list[str]:
    """Returns the paths of the repository that match, in the patterns' order."""
    paths = (path for pattern in patterns for path in sorted(ROOT.glob(pattern)))
    return [path.relative_to(ROOT).as_posix() for path in paths]


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def toctree(pages: Iterable[str], caption: str) -> str:
    """Returns the directive that lists these pages in the sidebar."""
    return "\n".join(["\n```{toctree}", ":hidden:", f":caption: {caption}", "", *pages, "```\n"])


def write_listing(site: Path, name: str) -> None:
    """Writes a page that shows a file of code, or the names in a folder."""
    path = ROOT / name
    if path.is_dir():
        text = "\n".join(sorted(child.name for child in path.iterdir()))
    else:
        text = path.read_text(encoding="utf-8")
    language = "python" if path.suffix == ".py" else "text"
    write(site / f"{name}.md", f"{OUTSIDE_SIDEBAR}# {name}\n\n````{language}\n{text}\n````\n")


def with_site_links(site: Path, name: str) -> str:
    """Returns a page's text with its links turned to the site, and adds the files they need."""

    def turn(link: re.Match[str]) -> str:
        target = ((ROOT / name).parent / link[0]).resolve()
        if not target.exists():
            return link[0]  # Sphinx reports it.
        path = target.relative_to(ROOT).as_posix()
        if target.suffix == ".md":
            return "/index.md" if path == "README.md" else link[0]
        if target.suffix == ".py" or target.is_dir():
            write_listing(site, path)
            return f"/{path}.md"
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(target, site / path)
        return link[0]

    parts = docstrings.FENCE.split((ROOT / name).read_text(encoding="utf-8"))
    parts[::2] = [LINK.sub(turn, prose) for prose in parts[::2]]
    return "".join(parts)


def collect(site: Path) -> None:
    site.mkdir(parents=True)
    pages = find("CHANGELOG.md", "docs/**/*.md", "benchmarks/*.md")
    for name in pages:
        text = with_site_links(site, name)
        write(site / name, docstrings.link_names(text) if name == "docs/reference.md" else text)
    for name in find("examples/*.py"):
        write_listing(site, name)

    for name in docstrings.PUBLIC:
        write(site / f"api/{name}.md", OUTSIDE_SIDEBAR + docstrings.page(name))
    write(site / "api/index.md", OUTSIDE_SEARCH + docstrings.index())
    write(site / "api/schedules.md", docstrings.link_names(schedules.PAGE))
    schedules.plot(site / "api/schedules.png")

    readme = with_site_links(site, "README.md")
    # The guides are in the order of the README's table, which has its last link to each.
    guides = sorted(find("docs/guide/*.md"), key=readme.rfind)
    sections = {
        "Guides": ["docs/tour.md", *guides],
        "Reference": ["docs/reference.md", "api/index.md", "api/schedules.md"],
        "Measurements": find("docs/measurements.md", "benchmarks/*.md"),
        "Examples": [f"{Path(name).name} <{name}.md>" for name in find("examples/*.py")],
    }
    listed = {name for section in sections.values() for name in section}
    sections["The project"] = [name for name in pages if name not in listed]
    contents = "".join(toctree(section, caption) for caption, section in sections.items())
    write(site / "index.md", readme + contents)


if __name__ == "__main__":
    collect(Path(sys.argv[1]))
