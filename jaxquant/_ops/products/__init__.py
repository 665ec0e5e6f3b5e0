"""The operations that multiply by a `QArray`."""
