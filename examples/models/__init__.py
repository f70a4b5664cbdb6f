"""Pretrained models in plain JAX, shared by the examples, the tests and the benchmarks."""
