"""`analyze` and its `Report`: what quantizing would do to an array or a tree."""
