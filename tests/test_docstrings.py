"""`help()` on any public name shows a readable signature, Args, Returns and an example.

tests/test_doctests.py runs the examples.
"""

import importlib
import inspect
import pkgutil
import re
from functools import cached_property

import pytest

import jaxquant

pytestmark = pytest.mark.every_case

SUBMODULES = [found.name for found in pkgutil.iter_modules(jaxquant.__path__)]
MODULES = ["jaxquant", *(f"jaxquant.{name}" for name in SUBMODULES if not name.startswith("_"))]


def public_objects(module):
    for name in module.__all__:
        value = getattr(module, name)
        if callable(value):
            yield name, value
        if inspect.isclass(value):
            yield from ((f"{name}.{key}", member) for key, member in public_members(value))


def public_members(cls):
    for name, member in inspect.getmembers(cls):
        member = property(member.func) if isinstance(member, cached_property) else member
        function = member.fget if isinstance(member, property) else member
        is_ours = str(getattr(function, "__module__", "")).startswith("jaxquant")
        # Keras documents the methods that a subclass of its model overrides.
        is_ours &= not any(
            hasattr(b, name) for b in cls.__mro__ if b.__module__.startswith("keras")
        )
        if is_ours and inspect.isroutine(function) and not name.startswith("_"):
            yield name, member


def section(doc, *titles):
    pattern = rf"(?m)^(?:{'|'.join(titles)}):\n((?:  .*\n|\n)+)"
    return "".join(re.findall(pattern, f"{doc}\n"))


def faults_of(value):
    doc = inspect.getdoc(value) or ""
    if isinstance(value, property):
        yield from [] if doc else ["has no docstring"]
        return
    signature, is_class = inspect.signature(value), inspect.isclass(value)
    if not is_class and not re.match(r"[A-Z][\w-]*s\b", doc):
        yield "does not open with a verb"
    names = [name for name in signature.parameters if name != "self" and not name.startswith("_")]
    described = section(doc, "Args", "Attributes")
    described = re.findall(r"\w+", " ".join(re.findall(r"(?m)^ +([\w*, ]+):", described)))
    # A class with no Args is one that users get from a function.
    takes_arguments = not is_class or section(doc, "Args")
    if takes_arguments and (missing := [name for name in names if name not in described]):
        yield f"lacks in Args: {', '.join(missing)}"
    returns = not is_class and signature.return_annotation not in (None, "None")
    if returns and not section(doc, "Returns", "Yields"):
        yield "lacks Returns"
    if ">>>" not in section(doc, "Example", "Examples"):
        yield "lacks an Example"
    # An alias that is expanded buries the signature, and an address tells nothing.
    if re.search(r"typing\.|jaxquant\._|jax\._src|collections\.abc| at 0x", str(signature)):
        yield f"has an unreadable signature: {signature!s:.100}"


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_is_documented(name):
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        pytest.skip(f"it needs {error.name}")
    objects = dict(public_objects(module))
    faults = [f"{name} {fault}" for name, value in objects.items() for fault in faults_of(value)]
    assert objects
    assert not faults, "\n".join(["", *faults])
