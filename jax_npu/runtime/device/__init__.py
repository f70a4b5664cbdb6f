"""Finds and opens the device, and compiles and loads models for it."""
