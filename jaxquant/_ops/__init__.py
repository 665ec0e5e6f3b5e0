"""The public operations: each checks its arguments, makes a plan and has a backend run it."""
