"""What the object stores share. `backend.py` shows the way of a read."""
