"""The public functions, and the report."""
