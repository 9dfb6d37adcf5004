"""Saves memory in a model that was not written for invtorch. It imports none of the libraries that it serves."""

from ._residual import residual

__all__ = ["residual"]
