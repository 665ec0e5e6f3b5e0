"""The numerical contract in plain JAX, for every platform."""
