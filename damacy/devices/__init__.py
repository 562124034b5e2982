"""Where batches are decoded and kept. `cpu/` and `cuda/` each implement `interface.py`."""
