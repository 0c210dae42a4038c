"""Means over large sets of donors, which are taken once and kept."""
