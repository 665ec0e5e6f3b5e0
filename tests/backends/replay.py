"""Calls handlers as XLA would, with the standard library alone. jaxlib itself needs AVX.

    python replay.py LIBRARY < pickled calls > pickled results

The structures are those of xla/ffi/api/c_api.h, in which every field takes one 64-bit word.
"""

import ctypes
import pickle
import struct
import sys

BUFFER = 1
INSTANTIATE, EXECUTE = 0, 3
ARRAY, SCALAR, STRING = 1, 3, 4
ELEMENT_TYPES = {
    **{"bool": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint8": 6, "uint16": 7},
    **{"uint32": 8, "float16": 10, "float32": 11, "float8_e5m2": 19},
}
_kept = []


def address_of(data):
    _kept.append(ctypes.create_string_buffer(data))
    return ctypes.addressof(_kept[-1])


def words(*values):
    return address_of(struct.pack(f"{len(values)}q", *values))


def sized(*fields):
    """A structure starts with its size and a null pointer to extensions."""
    return 8 * (len(fields) + 2), 0, *fields


def span(text):
    return words(address_of(text.encode()), len(text))


def buffers(arrays, addresses):
    each = [
        words(*sized(ELEMENT_TYPES[dtype], address, len(shape), words(*shape)))
        for (dtype, shape, _), address in zip(arrays, addresses, strict=True)
    ]
    return sized(len(each), enums([BUFFER] * len(each)), words(*each))


def enums(values):
    return address_of(struct.pack(f"{len(values)}i", *values))


def attribute(value):
    if isinstance(value, str):
        return STRING, span(value)
    dtype, shape, data = value
    return ARRAY if shape else SCALAR, words(ELEMENT_TYPES[dtype], *shape, address_of(data))


Callback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64))
_states = []


@Callback
def register_type(arguments):
    return None


@Callback
def set_state(arguments):
    _states.append(arguments[5])


@Callback
def get_state(arguments):
    arguments[5] = _states[-1]


def api():
    """Of XLA's functions, those that a handler needs for its state."""
    register, set_, get = (
        ctypes.cast(callback, ctypes.c_void_p).value
        for callback in (register_type, set_state, get_state)
    )
    return words(*sized(*[0] * 9, register, 0, set_, get))


def run_stage(handler, stage, *fields):
    handler.restype = ctypes.c_void_p
    # The frame ends in a future, which its size does not count.
    assert handler(ctypes.c_void_p(words(*sized(api(), 0, stage, *fields), 0))) is None


def call(library, name, operands, results, attributes):
    """An array is (dtype, shape, bytes). The calls must be too small to ask XLA for threads."""
    names = sorted(attributes)
    kinds, values = zip(*(attribute(attributes[name]) for name in names), strict=True)
    inputs, outputs = ([address_of(data) for *_, data in xs] for xs in (operands, results))
    arrays = *buffers(operands, inputs), *buffers(results, outputs)
    named = sized(len(names), enums(kinds), words(*map(span, names)), words(*values))
    run_stage(library.jaxquant_instantiate, INSTANTIATE, *buffers([], []) * 2, *named)
    run_stage(getattr(library, f"jaxquant_{name}"), EXECUTE, *arrays, *named)
    return [ctypes.string_at(at, len(y[-1])) for at, y in zip(outputs, results, strict=True)]


if __name__ == "__main__":
    library = ctypes.CDLL(sys.argv[1])
    library.jaxquant_runnable_builds.restype = ctypes.c_char_p
    builds = library.jaxquant_runnable_builds().decode().split()
    results = [
        call(library, name, *arrays, attributes | {"build": builds[-1]})
        for name, *arrays, attributes in pickle.load(sys.stdin.buffer)
    ]
    pickle.dump((builds, results), sys.stdout.buffer)
