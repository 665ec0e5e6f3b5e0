"""What carries out a plan, and the dispatch that chooses it."""
