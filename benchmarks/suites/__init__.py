"""One suite a file. Each has `cases(scope)`."""
