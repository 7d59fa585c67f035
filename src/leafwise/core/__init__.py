"""Node kinds, the class registry and tree traversal. This package imports no array library."""
