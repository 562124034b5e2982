"""`damacy replay`: reads a batch that failed again, and says where the fault lies."""
