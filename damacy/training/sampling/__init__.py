"""Chooses the source and origin of each sample, from the seed, the epoch and its index."""
