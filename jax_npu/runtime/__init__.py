"""Runs compiled programs: it binds weights, loads regions on the device and checks their results."""
