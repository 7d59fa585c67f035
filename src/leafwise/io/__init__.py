"""File primitives: atomic writes, the safetensors reader and writer, and the tree codec.

`checkpoint/` builds `save` and `load` on this package. docs/format.md specifies the file format.
"""
