"""What forward leaves for backward: runs of steps, the calls in each step, and their slots (rules 1 and 4)."""
