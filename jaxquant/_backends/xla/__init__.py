"""Every plan in plain JAX, for any platform."""
