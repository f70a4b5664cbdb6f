"""The files that jax-npu keeps: the disk cache, and temporary folders."""
