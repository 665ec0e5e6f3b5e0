"""Files: our own, and other people's checkpoints, with one reader for each format."""
