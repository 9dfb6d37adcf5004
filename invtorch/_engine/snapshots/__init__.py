"""Finds the state that a call depends on, and puts it back while the call is replayed (rule 6)."""
