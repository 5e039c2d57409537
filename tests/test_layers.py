"""Imports run one way, down the layers of docs/architecture.md. The source is parsed, and never run."""

import ast
import functools
import graphlib
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "functional_optim"

# From the top down. A part may import those in later rows.
LAYERS = [
    ["__init__"],
    ["testing"],
    ["interop", "flax", "exporting"],
    ["privacy", "averaging", "quasi_newton", "scaler", "distributed", "memory"],
    ["rules", "schedulers"],
    ["engine"],
    ["backends"],
    ["gradients"],
    ["base"],
    ["jax_compat"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


@functools.cache
def imported_names(module):
    """The full name of everything that a module imports, also inside a function or for typing alone."""
    names = []
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def imported_modules(module):
    """Those of our modules that the names come from."""
    found = set()
    for top, *parts in (name.split(".") for name in imported_names(module)):
        if top == PACKAGE.name:
            prefixes = [parts[:length] for length in range(len(parts), -1, -1)]
            candidates = (".".join(name) for prefix in prefixes for name in (prefix, [*prefix, "__init__"]))
            found.add(next(name for name in candidates if name in MODULES))
    return found


def part_of(module):
    return module.split(".")[0]


def may_import(part, other):
    return part == other or DEPTH[part] < DEPTH[other]


def test_every_part_has_a_layer():
    assert set(map(part_of, MODULES)) == set(DEPTH)


def test_imports_run_down_the_layers():
    edges = {(module, other) for module in MODULES for other in imported_modules(module)}
    assert ("engine.step", "backends.choice") in edges
    assert {edge for edge in edges if not may_import(*map(part_of, edge))} == set()


def test_no_files_import_each_other_in_a_circle():
    """The sorter raises a CycleError, which lists the files of the circle."""
    imports = {module: imported_modules(module) - {module} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(MODULES)


def test_only_the_adapter_imports_what_jax_may_change():
    for module in MODULES:
        unstable = ["jax._src", "jaxlib.mlir", "jax.interpreters", "jax.extend"]
        forbidden = tuple(unstable[:1] if part_of(module) == "jax_compat" else unstable)
        assert [name for name in imported_names(module) if name.startswith(forbidden)] == [], module


def test_the_core_of_fo_grad_imports_neither_savings_nor_parts():
    core = [module for module in MODULES if module.startswith("gradients.autodiff.presence.")]
    imported = {other for module in core for other in imported_modules(module)}
    assert core and not [other for other in imported if ".savings." in other or ".parts." in other]
