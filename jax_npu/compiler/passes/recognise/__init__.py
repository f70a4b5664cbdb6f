"""Finds the patterns that the NPU has a fast op for."""
