"""Fills a template tree with loaded values.

The template is the `like=` argument of `load` and `from_flat`.
"""
