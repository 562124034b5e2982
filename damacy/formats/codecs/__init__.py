"""Host decoders for every codec.

Each codec is a step from bytes to bytes that knows from the metadata alone how large its result
is, or at most is. No size found in a chunk is trusted beyond that.
"""
