"""The site has every page, and its reference has exactly the public names, each with an example."""

import importlib
import inspect
import re

import pytest

from tests.support import ROOT, require

DOCS = ROOT / "docs"
MODULES = re.findall(r"^\| `(functional_optim[\w.]*)`", (DOCS / "reference/index.md").read_text(), re.M)
LISTED = [
    name for page in DOCS.glob("reference/*.md") for name in re.findall(r"(?m)^::: (.+)", page.read_text())
]


def public(module):
    if module.endswith(".flax"):
        require("flax")
    imported = importlib.import_module(module)
    objects = {name: getattr(imported, name) for name in imported.__all__}
    return {name: value for name, value in objects.items() if not inspect.ismodule(value)}


def test_the_reference_names_every_module_that_exports():
    exporting = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in (ROOT / "functional_optim").rglob("*.py")
        if re.search(r"(?m)^__all__ =", path.read_text())
    ]
    assert sorted(MODULES) == sorted(exporting)
    assert {name.rpartition(".")[0] for name in LISTED} == set(MODULES)


@pytest.mark.parametrize("module", MODULES)
def test_the_reference_lists_each_public_name_once(module):
    listed = [name for parent, _, name in (full.rpartition(".") for full in LISTED) if parent == module]
    assert sorted(listed) == sorted(public(module))


@pytest.mark.parametrize("module", MODULES)
def test_each_public_function_and_class_has_an_example(module):
    defined = {
        name: value.__doc__ or ""
        for name, value in public(module).items()
        if getattr(value, "__module__", "").startswith("functional_optim")  # a type alias has no docstring
    }
    assert defined
    assert [name for name, text in defined.items() if not re.search(r"Examples:\n +>>> ", text)] == []


def test_the_navigation_has_every_page():
    listed = set(re.findall(r"[\w/-]+\.md$", (ROOT / "mkdocs.yml").read_text(), re.M))
    assert {page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md")} - listed == set()
