"""`bucket`: runs a function at a few padded shapes, with the result of the unpadded one. It knows JAX, and no NPU."""
