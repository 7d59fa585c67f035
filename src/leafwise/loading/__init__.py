"""Prefetching of batches to a device."""
