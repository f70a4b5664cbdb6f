"""Compiles a region whose layers repeat in *pieces*, so that Intel's compiler gets each kind of layer only once.

The pieces are cut from the finished graph. So they compute what the whole does, from the same device copies.
"""
