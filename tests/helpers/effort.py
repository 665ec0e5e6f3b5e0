"""JAXQUANT_THOROUGH=1 lifts the limits that keep the suite short. It then takes many minutes."""

import os

import pytest

THOROUGH = os.environ.get("JAXQUANT_THOROUGH") == "1"

thorough_only = pytest.mark.skipif(not THOROUGH, reason="it needs JAXQUANT_THOROUGH=1")
