"""Rewrites what Intel's compiler refuses, or is slow to compile, into forms that it takes."""
