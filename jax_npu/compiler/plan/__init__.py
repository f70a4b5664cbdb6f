"""Decides what runs where. `planner.py` drives it, and `pipeline.py` lists the passes over a region's graph."""
