"""The calls of one jitted function: binding its weights, planning it and loading its regions."""
