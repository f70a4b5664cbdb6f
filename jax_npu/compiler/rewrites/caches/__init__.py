"""Rewrites that turn the many ways to update a cache into writes of its new rows."""
