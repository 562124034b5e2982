"""The parts of `damacy verify`."""
