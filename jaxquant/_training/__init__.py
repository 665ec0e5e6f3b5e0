"""Training in low precision: recipes, learned quantizers, adapters and optimizer state."""
