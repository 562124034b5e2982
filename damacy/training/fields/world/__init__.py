"""Crops in world coordinates: the grid of each source, and how samples may lie on it."""
