"""A step of training, and the workers that do it. `loop.py` and `server.py` tell the story."""
