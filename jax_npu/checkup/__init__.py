"""`jax-npu doctor` and `jax-npu selftest`."""
