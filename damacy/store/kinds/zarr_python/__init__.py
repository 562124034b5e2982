"""The stores of zarr-python, and its arrays and groups in them."""
