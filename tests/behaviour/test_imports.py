"""Imports point only down the list of rooms, and never into JAX's private modules."""

import ast
import re
from pathlib import Path

import pytest

import jaxquant

PACKAGE = Path(jaxquant.__file__).parent
MODULES = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py"))

BACKENDS = {"_dispatch", "_backends", "_native"}
MAY_IMPORT = {
    "_types": {"_types"},
    "_native": {"_native", "_types"},
    "_pure": {"_pure", "_types"},
    "_backends": {"_native", "_types"},
    "_dispatch": {"_backends", "_native", "_pure", "_types"},
    "_ops": {"_ops", "_dispatch", "_pure", "_types"},
}


def room_of(module):
    return Path(module).parts[0].removesuffix(".py")


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "A relative import would hide its room."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def parse(module):
    return ast.parse((PACKAGE / module).read_text(encoding="utf-8"))


@pytest.mark.parametrize("module", [m for m in MODULES if m not in ("__init__.py", "__main__.py")])
def test_imports_point_down(module):
    # The operators of a QArray import their operations when they are called.
    nodes = parse(module).body if module == "_types/qarray.py" else ast.walk(parse(module))
    used = {f"{name}.".split(".")[1] for name in imports(nodes) if name.startswith("jaxquant")}
    if (room := room_of(module)) in MAY_IMPORT:
        assert used <= MAY_IMPORT[room]
    else:
        assert not used & {*BACKENDS, "_pure"}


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
