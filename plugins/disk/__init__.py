"""The disk cache: ranges of remote objects, kept in a folder for all ranks and for later jobs."""
