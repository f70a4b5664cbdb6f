"""Keeps values within the range of half precision, and NaN from getting lost."""
