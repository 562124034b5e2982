"""A layout: the header and block table of a Blosc 1 frame, once they are checked.

It is a run of int32: the fields below, then the start and stop of each block in the frame. It
describes only regular frames. Whatever else a chunk holds goes to c-blosc on the host, which
decodes it or says what is wrong.
"""

HEADER_BYTES = 16
KIND, CODEC, SHUFFLE, TYPESIZE, BLOCK_BYTES, SPLITS, N_BLOCKS, LAYOUT_FIELDS = range(8)
IRREGULAR, STORED, COMPRESSED = range(3)  # the values of KIND

BYTE_SHUFFLE, MEMCPY, BIT_SHUFFLE, RESERVED, NO_SPLIT = 0x1, 0x2, 0x4, 0x8, 0x10  # a header's flags
BLOSCLZ_FORMAT, LZ4_FORMAT, SNAPPY_FORMAT, ZLIB_FORMAT, ZSTD_FORMAT = range(5)
MAX_SPLITS, MIN_SPLIT_BYTES = 16, 128
