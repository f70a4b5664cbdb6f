"""Reads how a program cuts up, writes to and stacks its caches."""
