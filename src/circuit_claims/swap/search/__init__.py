"""`discover`: finds each group's supernode from activations alone, and the edit with which it swaps.

The search is blind: no feature is chosen, weighted or dropped by its effect on an answer, since a search that is
free to do that can plant any answer. `ranking.py`, which picks the features, is given none.

Its constants were chosen on `world`'s development countries, and on benchmarks/studies/development.
"""
