"""`Loader`: `sampling/` chooses the samples, and `fields/` turns them into the engine's crops."""
