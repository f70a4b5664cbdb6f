"""Brings the graph into one form, so that each pattern is written once."""
