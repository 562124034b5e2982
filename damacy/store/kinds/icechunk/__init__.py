"""Icechunk repositories. Its library says where chunks lie, and we read them."""
