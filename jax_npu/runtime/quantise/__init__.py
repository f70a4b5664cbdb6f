"""Compresses a region's weights, or quantises its activations too, where the user asked for that."""
