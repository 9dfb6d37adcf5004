"""Saves memory in a model that was not written for invtorch. It imports none of the libraries that it serves."""

from ._flow import flow
from ._patch import remove
from ._residual import residual

__all__ = ["flow", "remove", "residual"]
