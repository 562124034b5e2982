"""The parts of `damacy bench`."""
