"""`discover`: finds each group's supernode, and the edit with which it swaps."""
