"""What the run-time checks of a region need to know of its structure."""
