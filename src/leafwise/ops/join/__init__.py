"""The implementations of `stack`, `cat` and `collate`, which join several trees into one.

In this package, a `group` is the list of the leaves that the trees have at one path, in the order
of the trees. With `missing="fill"`, a group holds `ABSENT` for each tree that lacks the path.
"""
