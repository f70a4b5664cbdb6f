"""Checks the device's results against the host's, and finds the ops at fault."""
