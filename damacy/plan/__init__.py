"""From crops to tables. Everything here is arrays in, arrays out: no I/O and no device.

place    which chunks the crops touch, and where each part goes in the batch
ranges   which bytes of those chunks are needed
waves    which chunks fit the memory together, and the merged reads that fetch them
streams  once the bytes are there, what to decode
"""
