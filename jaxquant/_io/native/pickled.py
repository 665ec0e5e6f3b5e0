"""Where the pickles of earlier releases look for classes that have moved."""

import sys
from types import ModuleType

from jaxquant._ops.calibrate.running_range import RunningRange

# Old module -> old name -> what builds the object now. `pickle` imports a module's parents too.
_MOVED: dict[str, dict[str, object]] = {
    "_ops.running_range": {"RunningRange": RunningRange},
    "_calibrate": {},
    "_calibrate.running_range": {"RunningRange": RunningRange},
}

for _module, _names in _MOVED.items():
    _path = f"jaxquant.{_module}"
    vars(sys.modules.setdefault(_path, ModuleType(_path))).update(_names)
