"""Looks at a model for `diagnose`, `check_inverse` and the conversions. No ordinary step needs it."""
