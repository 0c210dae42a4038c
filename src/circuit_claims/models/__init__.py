"""Weights: where they come from, how they load, and the features that are read from them."""
