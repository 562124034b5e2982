"""Zip archives, such as .zarr.zip and .ozx, read without unpacking."""
