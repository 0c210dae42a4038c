"""Runs requests on real weights. Importing a module here imports torch."""
