"""Records steps, joins them into runs, and drops what backward can rebuild (rules 1 to 3)."""
