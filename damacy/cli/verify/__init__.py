"""What `replay` and `verify` do: decode chunks on the host, and compare with zarr-python."""
