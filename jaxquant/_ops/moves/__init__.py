"""A `QArray`'s codes, rows, slices and shards, reached without arithmetic."""
