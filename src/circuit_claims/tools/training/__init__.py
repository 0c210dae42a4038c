"""Trains small transcoders for models that have none."""
