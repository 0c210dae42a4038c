"""`discover`: finds each group's supernode, and the edit with which it swaps.

Its constants were chosen on `world`'s development countries, and on benchmarks/studies/development.
"""
