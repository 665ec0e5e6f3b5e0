"""What each family of primitives does with a `Weight`. Importing a file registers its rules."""

from jaxquant._interpret.rules import (  # noqa: F401
    calls,
    collectives,
    control_flow,
    derivatives,
    lookups,
    moves,
    products,
    sharding,
    swaps,
    updates,
)
