"""Decides which values the device may round. The yardstick is a TPU, which rounds only the operands of dots."""
