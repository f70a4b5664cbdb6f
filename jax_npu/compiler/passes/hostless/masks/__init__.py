"""Computes a softmax's mask in half precision, although its fills are far beyond that range. See fills.py first."""
