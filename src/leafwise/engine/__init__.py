"""Code shared by all operations: leaf roles, the leaf visitor, checks and in-place writes."""
