"""Rewrites of a region's graph. They serve the device only: the host always runs the original ops."""
