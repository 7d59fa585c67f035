"""The JAX backend. Its modules are imported on first use, because they import JAX."""
