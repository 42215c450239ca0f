"""Comparing sets of rows, with no model."""
