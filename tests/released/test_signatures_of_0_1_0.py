"""A call that release 0.1.0 took means the same today. Only optional arguments may be added."""

import dataclasses
import json
from operator import attrgetter

import pytest
from released_samples import FIXTURES, parameters

import jaxquant as jq

RELEASED = json.loads((FIXTURES / "signatures.json").read_text())


@pytest.mark.parametrize("name", [name for name in RELEASED if RELEASED[name] is not None])
def test_parameters_keep_their_names_order_and_defaults(name):
    old, new = RELEASED[name], parameters(attrgetter(name)(jq))
    if name == "Scheme":  # There `...` leaves an argument to the preset, or else to its default.
        plain = {f"*{key}=Ellipsis": f"*{key}={x!r}" for key, x in vars(jq.Scheme("int8")).items()}
        new = [plain.get(parameter, parameter) for parameter in new]
    positional = [parameter for parameter in old if not parameter.startswith("*")]
    assert new[: len(positional)] == positional
    assert [parameter for parameter in new if parameter in old or "=" not in parameter] == old


def test_classes_and_their_attributes_are_still_there():
    for name in RELEASED:
        owner_name, _, attribute = name.rpartition(".")
        owner = getattr(jq, owner_name) if owner_name else jq
        fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
        assert attribute in [*dir(owner), *(field.name for field in fields)], name
