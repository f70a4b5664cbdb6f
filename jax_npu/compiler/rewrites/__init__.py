"""Rewrites of the user's program that need no weights. Each is exact up to f32's rounding."""
