"""The one exception that may send an operation down its slower path."""


class DeclinedError(ValueError):
    """The operation is valid on floats, but cannot keep a `QArray`'s codes, or follow a weight.

    Whoever has a way through floats may catch it. Any other error is a bug or a caller's mistake,
    and must surface.
    """
