"""The user's program, as a graph of StableHLO ops."""
