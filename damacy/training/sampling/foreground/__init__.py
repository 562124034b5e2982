"""Places crops on the voxels of a mask."""
