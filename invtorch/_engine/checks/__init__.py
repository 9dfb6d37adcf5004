"""Compares a replay with a few numbers that were taken in forward, and judges the difference (rule 7)."""
