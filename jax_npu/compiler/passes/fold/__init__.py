"""Folds constant scales, shifts and padding into the layers beside them."""
