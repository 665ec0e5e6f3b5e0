"""Plans: everything about a call that is known before its arrays are."""
