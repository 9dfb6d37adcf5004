"""Replays the steps, last first: it rebuilds their inputs, fills their slots and mends drift (rules 5 and 8)."""
