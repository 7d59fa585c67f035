"""Renames the paths of a tree's leaves."""
