"""From crops to tables. Everything here is arrays in, arrays out: no I/O and no device.

tables.py defines the tables. The loops that fill them are in compiled/:

place          which chunks the crops touch, and where each part goes in the batch
decoded_cache  which of them are held decoded, and which will be
ranges         which bytes of those chunks are needed
host_share     which chunks the host stage decodes, in place of the device
pieces         those bytes, as the chunk store is asked for them
waves          which chunks fit the memory together, and the moves that take them to a GPU
streams        once the bytes are there, what to decode
host_work      the same for the host stage, which packs the voxels as `packing` says
"""
