"""Other people's checkpoints: one reader for each format, and writers for some."""
