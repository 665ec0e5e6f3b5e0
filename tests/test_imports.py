"""Imports point only down the list of rooms, and never into JAX's private modules."""

import ast
import re
from pathlib import Path

import pytest

import jaxquant

PACKAGE = Path(jaxquant.__file__).parent
MODULES = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py"))

# From the top down. A module may import its own floor and those below.
FLOORS = [
    ("compat", "_cli"),
    ("_io", "_report"),
    ("_training",),
    ("_ptq",),
    ("_interpret",),
    ("_ops",),
    ("_arguments",),
    ("_backends.dispatch",),
    ("_backends.lowering", "_backends.describe"),
    ("_backends.choice",),
    ("_backends.cpu", "_backends.cuda"),
    ("_backends.parts", "_backends.partitioner"),
    ("_backends.xla",),
    ("_backends.exact", "_backends"),
    ("_types", "_extras"),
]
OPERATIONS = 5
# Their operators import their operations when they are called.
WITH_OPERATORS = "_types/qarray.py", "_types/adapted.py"
ABOVE_ALL = "__init__.py", "__main__.py", "_cli/status.py"


def floor_of(name):
    path = f"{name.removeprefix('jaxquant.').replace('/', '.')}."
    return next(
        i for i, rooms in enumerate(FLOORS) if path.startswith(tuple(f"{r}." for r in rooms))
    )


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "A relative import would hide its room."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def parse(module):
    return ast.parse((PACKAGE / module).read_text(encoding="utf-8"))


@pytest.mark.parametrize("module", [m for m in MODULES if m not in ABOVE_ALL])
def test_imports_point_down(module):
    nodes = parse(module).body if module in WITH_OPERATORS else ast.walk(parse(module))
    own = floor_of(module)
    for name in imports(nodes):
        if name.startswith("jaxquant"):
            assert floor_of(name) >= own, name
            # Only the operations know that there are backends.
            if name.startswith("jaxquant._backends"):
                assert own == OPERATIONS or module.startswith("_backends"), name


def test_nothing_uses_private_jax():
    private = re.compile(r"\bjax(lib)?\._")
    for module in MODULES:
        tree = parse(module)
        assert not private.search(" ".join([ast.unparse(tree), *imports(ast.walk(tree))])), module


def test_the_top_of_the_package_only_exports():
    assert {type(node) for node in parse("__init__.py").body} <= {
        ast.Expr,
        ast.ImportFrom,
        ast.Assign,
    }
    assert {name for name in vars(jaxquant) if not name.startswith("_")} == set(jaxquant.__all__)
