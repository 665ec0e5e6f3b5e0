"""The paths under which the releases' pickles name our classes.

A pickle names a class by its module. Each path below stays importable wherever its class has moved,
since importing any of them imports `jaxquant` first, and with it this table.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

import jax

from jaxquant._interpret.interpreter import Use
from jaxquant._interpret.tracked import Leaf
from jaxquant._io.native.subclasses import PermutedQArray, QArrayWithActivations, RotatedQArray
from jaxquant._ops.calibrate.running_range import RunningRange
from jaxquant._report.comparison import Comparison
from jaxquant._report.explain import Explanation
from jaxquant._report.measure import Measurement
from jaxquant._report.records import Entry, Layer
from jaxquant._report.report import Report
from jaxquant._training.amax_history import AmaxHistory
from jaxquant._training.learned.activations import WithActivations
from jaxquant._training.learned.codebook import LearnedCodebook
from jaxquant._training.learned.places import Tied
from jaxquant._training.learned.quantizer import Recalibrated
from jaxquant._training.learned.rounding import LearnedRounding
from jaxquant._training.learned.scales import LearnedScales
from jaxquant._training.moment import Moment
from jaxquant._training.recipe import Operand, Recipe
from jaxquant._types.adapter import Adapted
from jaxquant._types.formats import Codebook, DenseCodebook, FloatFormat, IntFormat
from jaxquant._types.frozen import Static
from jaxquant._types.layout import Layout
from jaxquant._types.params import QParams
from jaxquant._types.partly_quantized import PartlyQuantized
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme


class _ReleasedBase:
    """The base of an adapter, which release 0.1 pickled as its leaves and their `PyTreeDef`."""

    _leaves: list[Any]
    _structure: Any

    def tree(self) -> QArray:
        return self._structure.unflatten(self._leaves)


class _ReleasedAdapted:
    """Builds an `Adapted` from the fields that release 0.1 pickled, in a tree or a `PyTreeDef`."""

    def __new__(cls, **fields: Any) -> Any:
        adapted = object.__new__(Adapted)
        adapted.__setstate__(fields)
        return adapted


jax.tree_util.register_dataclass(_ReleasedAdapted, ["down", "up"], ["scale", "_base", "_box"])

_RELEASED: dict[str, object] = {
    "_calibrate.running_range.RunningRange": RunningRange,
    "_interpret.interpreter.Use": Use,
    "_interpret.weight.Leaf": Leaf,
    "_ops.running_range.RunningRange": RunningRange,
    "_report.comparison.Comparison": Comparison,
    "_report.comparison.Layer": Layer,
    "_report.explain.Explanation": Explanation,
    "_report.measure.Measurement": Measurement,
    "_report.records.Entry": Entry,
    "_report.report.Report": Report,
    "_training.amax_history.AmaxHistory": AmaxHistory,
    "_training.learned.codebook.LearnedCodebook": LearnedCodebook,
    "_training.learned.places.Tied": Tied,
    "_training.learned.quantizer.Recalibrated": Recalibrated,
    "_training.learned.rounding.LearnedRounding": LearnedRounding,
    "_training.learned.scales.LearnedScales": LearnedScales,
    "_training.moment.Moment": Moment,
    "_training.recipe.Operand": Operand,
    "_training.recipe.Recipe": Recipe,
    "_types.adapted.Adapted": _ReleasedAdapted,
    "_types.formats.Codebook": Codebook,
    "_types.formats.DenseCodebook": DenseCodebook,
    "_types.formats.FloatFormat": FloatFormat,
    "_types.formats.IntFormat": IntFormat,
    "_types.frozen.Frozen": _ReleasedBase,
    "_types.layout.Layout": Layout,
    "_types.params.QParams": QParams,
    "_types.permuted.PermutedQArray": PermutedQArray,
    "_types.qarray.QArray": QArray,
    "_types.rotated.RotatedQArray": RotatedQArray,
    "_types.scheme.Scheme": Scheme,
    "_types.with_activations.QArrayWithActivations": QArrayWithActivations,
}


def _module(name: str) -> ModuleType:
    """The module of that name, or an empty one in its place. `pickle` imports parents too."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        _module(name.rpartition(".")[0])
        return sys.modules.setdefault(name, ModuleType(name))


def _publish(path: str, value: object) -> None:
    module, _, name = f"jaxquant.{path}".rpartition(".")
    setattr(_module(module), name, value)


for _path, _value in _RELEASED.items():
    _publish(_path, _value)

# Public classes are pickled as `jaxquant.Name`. These are the others that a result may hold.
for _class in (
    *(Adapted, Static, Moment, Tied, Recalibrated, LearnedScales, LearnedCodebook, LearnedRounding),
    *(PartlyQuantized, WithActivations, Layout, Entry, Measurement, Layer, Use, Leaf),
):
    _class.__module__ = "jaxquant._pickled"
    _publish(f"_pickled.{_class.__name__}", _class)
