"""Writes a region's graph as an OpenVINO model."""
