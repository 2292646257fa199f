"""Modules built from the ops."""

from interfuse.nn.linear import Linear

__all__ = ["Linear"]
