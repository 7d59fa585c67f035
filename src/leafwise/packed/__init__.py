"""The implementation of `Packed`: its layout, state, node kind and serialization."""
