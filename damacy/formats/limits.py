"""Bounds on what stored data may ask for. All lie above real use, and precede any allocation."""

MAX_METADATA_BYTES = 64 * 2**20
MAX_METADATA_NESTING = 128

# Of an axis, and of the number of files. The sum of two such numbers still fits an int64.
MAX_EXTENT = 2**62 - 1

MAX_CHUNK_BYTES = 2**30  # decoded
# Between two codecs a chunk may be larger than at either end.
MAX_INTERMEDIATE_BYTES = 2 * MAX_CHUNK_BYTES
MAX_SHARD_INDEX_BYTES = 256 * 2**20  # of its entries, without the checksum

MAX_CHAIN_LENGTH = 16
MAX_SHARD_NESTING = 8

MAX_STORE_KEYS = 20_000_000  # members of an archive, references in a file, chunks in a manifest
MAX_STORE_INDEX_BYTES = 4 * 2**30  # an archive's directory, or a JSON file of references
