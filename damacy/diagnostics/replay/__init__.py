"""The record of a batch that failed, which `damacy replay` runs again.

record    makes it, and writes it to a file
secrets   keeps credentials out of it
reading   checks a file, and turns it back into a batch
"""
