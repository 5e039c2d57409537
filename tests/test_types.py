"""What a user's type checker sees: real types in every public signature, which catch common slips."""

import ast
import inspect
import re
import textwrap

import pytest

from tests.test_reference import MODULES, public


def annotations(node):
    """The name and annotation of each public argument, result and field in a definition."""
    if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
        yield node.target.id, node.annotation
    elif isinstance(node, ast.ClassDef):
        for member in node.body:
            yield from annotations(member)
    elif isinstance(node, ast.FunctionDef) and re.fullmatch(r"[^_].*|__(init|new|call)__", node.name):
        # *args and **kwargs are left out: they are passed on to a function of the user's or of Flax's.
        for argument in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs):
            yield f"{node.name}({argument.arg})", argument.annotation
        yield node.name, node.returns


@pytest.mark.parametrize("module", MODULES)
def test_no_public_signature_has_a_bare_any(module):
    found = {
        f"{owner.__qualname__}: {name}": ast.unparse(annotation)
        for value in public(module).values()
        if inspect.isclass(value) or inspect.isfunction(value)
        for owner in getattr(value, "__mro__", [value])
        if owner.__module__.startswith("functional_optim")
        for name, annotation in annotations(ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0])
        if annotation is not None
    }
    bare = re.compile(r"Any( \| None)?|tuple\[(.*, )?Any(, [^\[\]]*)?\]")
    assert {name: text for name, text in found.items() if bare.fullmatch(text)} == {}
