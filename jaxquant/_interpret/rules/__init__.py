"""What each primitive does with a tracked value. Importing a file registers its rules."""

from jaxquant._interpret.rules import (  # noqa: F401
    calls,
    collectives,
    control_flow,
    derivatives,
    lookups,
    moves,
    products,
    sharding,
    updates,
)
