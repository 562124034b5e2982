"""Makes the requests of samples that are resampled: crops of boxes, and a table for the device."""
