"""Kerchunk references: Zarr metadata, with chunks that are ranges of other files."""
