"""A MkDocs hook that puts the README, and the other files outside docs/ that pages link to, on the site.

The pages link by paths in the repository, so that they can also be read there.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
PAGES = {
    "index.md": ROOT / "README.md",
    "changelog.md": ROOT / "CHANGELOG.md",
    "contributing.md": ROOT / "CONTRIBUTING.md",
}
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def _place_on_site(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    named = (name for name, source in PAGES.items() if source == path)
    return next(named, f"source/{path.relative_to(ROOT).as_posix()}.md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds `PAGES`, and a listing of each other linked file. MkDocs reports a link to a missing one."""
    for name, source in PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(source)))
    sources = [Path(page.abs_src_path) for page in files.documentation_pages()]
    linked = {(path.parent / link).resolve() for path in sources for link in LINK.findall(path.read_text())}
    for path in sorted(linked - {*PAGES.values()}):
        if path.is_file() and not path.is_relative_to(DOCS):
            listing = f"# {path.relative_to(ROOT)}\n\n````{path.suffix[1:]}\n{path.read_text()}````\n"
            unlisted = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, _place_on_site(path), content=listing, inclusion=unlisted))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Points each link at its target's place on the site."""
    if page.file.abs_src_path is None:  # a listing
        return markdown
    folder, here = Path(page.file.abs_src_path).parent, Path(page.file.src_uri).parent
    return LINK.sub(
        lambda link: os.path.relpath(_place_on_site((folder / link[0]).resolve()), here), markdown
    )
