"""The documented functions. These modules are not compiled, so `help` can show the docstrings."""
