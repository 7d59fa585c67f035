"""The implementations of reductions, comparisons and finiteness checks."""
