"""Turns a request into a bundle. A warm start imports nothing of this folder."""
