"""From options to a run that trains: a new one or a resumed one. `session.py` tells the story."""
