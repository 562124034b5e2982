"""Pictures of samples: `reading.py` reads them, `panels.py` cuts planes, `figure.py` draws."""
