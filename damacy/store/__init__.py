"""Reads and caches the metadata in storage: documents, listings and shard indexes."""
