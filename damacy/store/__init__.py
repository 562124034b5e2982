"""Finds arrays and groups in storage, and reads their metadata."""
