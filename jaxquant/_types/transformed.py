"""Old names for tests of `QArray._input`."""

from typing import Any

import jax

from jaxquant._types.qarray import KeyedQArray, QArray, check_untransformed, untransformed

__all__ = ["TransformedQArray", "check_untransformed", "kind", "untransformed"]


def kind(name: str, holds: Any, leaves: str = "", static: str = "") -> Any:
    def check(_: Any, q: Any) -> bool:
        return isinstance(q, QArray) and bool(holds(q))

    def new(_: Any, **state: Any) -> QArray:
        q = object.__new__(QArray)
        if state:
            q.__setstate__(state)
        return q

    old = type("Kind", (type,), {"__instancecheck__": check})(name, (), {"__new__": new})
    data = f"data scale zero_point tensor_scale {leaves}".split()
    return jax.tree_util.register_dataclass(old, data, f"_layout {static}".split())


TransformedQArray = kind("TransformedQArray", lambda q: q._input.transform)
_FIELDS = {"input_low": "low", "input_high": "high", "block": "rotation_block"}
_FIELDS |= {name: name for name in ("smoothing", "activations")}
for _old, _new in (_FIELDS | {"_transform": "transform"}).items():
    setattr(QArray, _old, property(lambda q, name=_new: getattr(q._input, name)))  # type: ignore[misc]
_init = KeyedQArray.__init__


def _init_with_old_names(q: Any, *args: Any, **fields: Any) -> None:
    if old := {_FIELDS[name]: fields.pop(name) for name in list(fields) if name in _FIELDS}:
        fields["_input"] = fields["_input"]._replace(**old)
    _init(q, *args, **fields)


KeyedQArray.__init__ = _init_with_old_names  # type: ignore[method-assign,assignment]
QArray._untransformed = property(untransformed)  # type: ignore[attr-defined]
