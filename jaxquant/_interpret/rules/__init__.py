"""What each primitive does with a tracked value. Importing a file registers its rules.

To add one, write `@rule("name")` above a function of a `Site` and the primitive's operands, with a
keyword for each parameter that it understands. It returns `Tracked` values or floats, or raises
`DeclinedError` with the reason that `explain` shows. Add a case to tests/interpret/test_rules.py.
"""

from jaxquant._interpret.rules import (  # noqa: F401
    attention,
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
