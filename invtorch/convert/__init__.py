"""Saves memory in a model that was not written for invtorch. It imports none of the libraries that it serves."""

from ._flow import flow
from ._residual import residual

__all__ = ["flow", "residual"]
