"""Turns requests for batches into batches, on either device. Start at reader.py and engine.py."""
