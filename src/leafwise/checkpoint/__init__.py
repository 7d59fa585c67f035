"""The implementation of `save` and `load`.

This package adds shards, templates and background saves to the file primitives in `leafwise.io`.
"""
