"""Measuring scripts that are no command. Run one as `PYTHONPATH=tests python -m benchmarks.NAME`."""
