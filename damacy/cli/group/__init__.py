"""`damacy group`: lists a rank group's members, or runs a whole group on this machine."""
