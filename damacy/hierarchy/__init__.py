"""`damacy.open`, and the arrays and groups that it returns."""
