"""Chooses, among equal forms, the one that Intel's schedule for the platform runs soonest.

docs/performance.md gives each form's estimates.
"""
