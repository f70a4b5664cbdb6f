"""Counts and times what the process does. It imports nothing of the compiler."""
