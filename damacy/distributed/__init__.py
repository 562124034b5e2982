"""Which rank this process is, and the settings of a group of ranks."""
