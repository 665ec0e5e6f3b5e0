"""What carries out a plan, and the dispatch that picks it."""
