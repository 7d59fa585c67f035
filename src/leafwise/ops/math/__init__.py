"""Arithmetic on trees, and the forwarding of NumPy and torch functions to their leaves."""
