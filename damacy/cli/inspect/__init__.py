"""The parts of `damacy inspect`."""
