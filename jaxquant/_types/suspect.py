"""Warnings about calls that work, but are unlikely to do what their author meant."""

import sys
import warnings
from types import FrameType


def warn(message: str) -> None:
    """Points at the innermost caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "jaxquant":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
