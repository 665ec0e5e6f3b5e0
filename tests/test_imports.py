"""Imports point only down the list of layers, wherever they are written, and form no circle."""

import ast
import graphlib
import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import jaxquant

pytestmark = pytest.mark.every_case

PACKAGE = Path(jaxquant.__file__).parent
# From the top down. A module may import its own layer and those below.
LAYERS = [
    ON_THE_PUBLIC_API := ("__main__", "_cli", "llm", "keras"),
    EXPORTS := ("", "compat"),
    ("_io", "_report"),
    ("_ptq", "_training"),
    ("_interpret",),
    ("_ops",),
    ("_backends",),
    ("_types", "_arguments", "_extras"),
]
ALWAYS_INSTALLED = {"jax", "jaxlib", "jaxquant", "ml_dtypes", "numpy", "tqdm"}
ALWAYS_INSTALLED |= sys.stdlib_module_names


class Import(NamedTuple):
    by: str
    name: str  # Dotted in full: a module, or a name in one.
    in_function: bool
    for_typing: bool

    @property
    def package(self):
        return self.name.partition(".")[0]

    @property
    def module(self):
        """The one of ours that it reads, or None."""
        return next((m for m in (self.name, self.name.rpartition(".")[0]) if m in TREES), None)

    @property
    def runs_at_import(self):
        return not (self.in_function or self.for_typing)

    def __str__(self):
        return f"{self.by} imports {self.name}"


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def imports(by, node, in_function=False, for_typing=False):
    if isinstance(node, ast.Import):
        yield from (Import(by, alias.name, in_function, for_typing) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, f"A relative import in {by} would hide its layer."
        names = (f"{node.module}.{alias.name}" for alias in node.names)
        yield from (Import(by, name, in_function, for_typing) for name in names)
    in_function |= isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    for_typing |= isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in ast.iter_child_nodes(node):
        yield from imports(by, child, in_function, for_typing)


TREES = {module_of(path): ast.parse(path.read_bytes()) for path in sorted(PACKAGE.rglob("*.py"))}
IMPORTS = [each for module, tree in TREES.items() for each in imports(module, tree)]
OURS = [each for each in IMPORTS if each.package == "jaxquant"]


def place_of(module):
    return f"{module}.".split(".")[1]


def layer_of(module):
    layers = [i for i, places in enumerate(LAYERS) if place_of(module) in places]
    assert layers, f"{module} is in no layer."
    return layers[0]


def attributes(module):
    return (node for node in ast.walk(TREES[module]) if isinstance(node, ast.Attribute))


def extras_loaded_with(module):
    """The imports of optional packages that importing `module` leads to."""
    reached = [module]
    for current in reached:
        for each in IMPORTS:
            if each.by == current and each.runs_at_import:
                if each.package not in ALWAYS_INSTALLED:
                    yield each
                elif each.module and each.module not in reached:
                    reached.append(each.module)


def assert_none(faults):
    faults = sorted(set(map(str, faults)))
    assert not faults, "\n".join(["", *faults])


def test_imports_point_down():
    assert_none(each for each in OURS if layer_of(each.module) < layer_of(each.by))


def test_no_files_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter()
    for each in OURS:
        order.add(each.by, each.module)
    order.prepare()  # Its error lists a circle.


def test_an_import_inside_a_function_is_for_an_optional_extra():
    def is_optional(each):
        if each.module:
            return any(extras_loaded_with(each.module))
        return each.package not in ALWAYS_INSTALLED

    assert_none(each for each in IMPORTS if each.in_function and not is_optional(each))


def test_no_import_hides_in_a_call():
    calls = re.compile(r"\b(import_module|__import__)\(f?'(jaxquant|\.)")
    assert_none(module for module, tree in TREES.items() if calls.search(ast.unparse(tree)))


def test_the_package_and_the_command_start_without_extras():
    assert_none([*extras_loaded_with("jaxquant"), *extras_loaded_with("jaxquant.__main__")])


def test_what_stands_on_the_public_api_uses_no_private_name():
    def is_private(name):
        is_internal = place_of(name) not in (*ON_THE_PUBLIC_API, "_extras")
        return is_internal and re.search(r"\._(?!_)", name)

    modules = [module for module in TREES if place_of(module) in ON_THE_PUBLIC_API]
    assert_none(each for each in OURS if each.by in modules and is_private(each.name))
    assert_none(
        f"{module} uses {ast.unparse(node)}"
        for module in modules
        for node in attributes(module)
        if re.fullmatch(r"(jq|jaxquant)\._(?!_)\w*", ast.unparse(node))
    )


def test_only_the_operations_know_of_backends():
    knowing = (*EXPORTS, "_ops", "_backends")
    assert_none(
        each
        for each in OURS
        if place_of(each.module) == "_backends" and place_of(each.by) not in knowing
    )


def test_operations_reach_kernels_only_through_plans():
    backends = "jaxquant._backends.cpu.", "jaxquant._backends.cuda."
    assert_none(
        each for each in OURS if place_of(each.by) == "_ops" and each.name.startswith(backends)
    )


def test_ptq_and_training_leave_jaxprs_to_the_interpreter():
    assert_none(
        module
        for module in TREES
        if place_of(module) in ("_ptq", "_training")
        and any(node.attr == "eqns" for node in attributes(module))
    )


def test_nothing_uses_private_jax():
    private = re.compile(r"\bjax(lib)?\._(?!_)")
    assert_none(each for each in IMPORTS if private.match(each.name))
    assert_none(module for module, tree in TREES.items() if private.search(ast.unparse(tree)))


@pytest.mark.parametrize("module", ["jaxquant", "jaxquant.compat"])
def test_the_top_of_the_package_only_exports(module):
    assert {type(node) for node in TREES[module].body} <= {ast.Expr, ast.ImportFrom, ast.Assign}
    # Importing a subpackage by name, such as jaxquant.llm, also makes it an attribute.
    names = {name for name in vars(sys.modules[module]) if not name.startswith("_")}
    assert names - set(ON_THE_PUBLIC_API) == set(sys.modules[module].__all__)
