"""A pytest plugin that wraps each handler as guard_pages.cc says. See tools/sanitize.sh."""

import ctypes
import os
import sys

import jax

assert "jaxquant" not in sys.modules, "Its import registers the handlers, so this must come first."

wrap, capsule = ctypes.CDLL(os.environ["GUARD_PAGES"]).with_guard_pages, jax.ffi.pycapsule
wrap.restype = ctypes.CFUNCTYPE(None)
jax.ffi.pycapsule = lambda handler: capsule(wrap(handler))
