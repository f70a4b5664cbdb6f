"""Finds the values that weights alone decide, and the forms in which they can reach the device."""
