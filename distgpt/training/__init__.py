"""A step of training, and the workers that do it. Start at `loop.py`, then `server.py`."""
