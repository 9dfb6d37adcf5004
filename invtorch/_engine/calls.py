"""A model that was stored in format version 1, and holds `reuse`, looks for it here."""

from .reuse import reuse as reuse
