"""Every snippet in the README and the docs runs, and every link leads somewhere."""

import ast
import doctest
import importlib
import re
import runpy

import jax
import jax.numpy as jnp
import pytest

import functional_optim as fo
from tests.support import ROOT, require, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# New users copy these, so each gets a fresh interpreter. The others share this one and its imports.
FIRST_PAGES = ["README.md", "walk-through.md"]
NEEDS = {"interop": "torch", "testing": "torch", "flax": "flax", "privacy.accounting": "dp_accounting"}


def snippets(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets_run(page, x32, tmp_path, monkeypatch):
    require("torch")
    (tmp_path / "page.py").write_text(snippets(page))
    if page.name in FIRST_PAGES:
        run_python("page.py", cwd=tmp_path, env={"JAX_PLATFORMS": "cpu"})
    else:
        monkeypatch.chdir(tmp_path)
        runpy.run_path("page.py", run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize(
    "module",
    [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in sorted((ROOT / "functional_optim").rglob("*.py"))
        if ">>> " in path.read_text()
    ],
)
def test_docstring_examples_hold(module, x32, tmp_path, monkeypatch):
    for name, needed in NEEDS.items():
        if module.startswith(f"functional_optim.{name}"):
            require(needed)
    monkeypatch.chdir(tmp_path)
    # An example sees only the three names that the reference tells its reader to import.
    result = doctest.testmod(importlib.import_module(module), globs={"fo": fo, "jax": jax, "jnp": jnp})
    assert result.attempted > 0
    assert result.failed == 0


def test_the_faq_quotes_the_source():
    """One of the package's strings holds each quoted error, with anything in place of the dots."""
    texts = [
        "".join(
            part.value if isinstance(part, ast.Constant) else "?" for part in getattr(node, "values", [node])
        )
        for path in (ROOT / "functional_optim").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))
    ]
    quotes = re.findall(r"(?m)^\| `(.+?)` \|", (ROOT / "docs/faq.md").read_text())
    patterns = [re.compile(".*".join(map(re.escape, quote.strip(". ").split("...")))) for quote in quotes]
    assert quotes
    assert [pattern.pattern for pattern in patterns if not any(map(pattern.search, texts))] == []
