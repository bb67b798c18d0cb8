"""Training. `loop.py` and `server.py` tell the story; `start.py` gets a run ready for them."""
