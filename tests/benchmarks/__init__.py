"""Measuring scripts that are no command. Run one with `PYTHONPATH=tests python -m`."""
