"""Gives a replay the same compiled code as forward had (rule 6)."""
