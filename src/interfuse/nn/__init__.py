"""Modules built from the ops."""

from interfuse.nn.dit import DiTBlock
from interfuse.nn.linear import Linear
from interfuse.nn.mla import MLAProjection

__all__ = ["DiTBlock", "Linear", "MLAProjection"]
