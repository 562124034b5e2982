"""Turns requests for batches into batches, on either device. `engine.py` shows the way of one."""
