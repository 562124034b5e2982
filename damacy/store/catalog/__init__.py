"""What is known of the stored data: metadata, shard indexes and blosc layouts, each cached."""
