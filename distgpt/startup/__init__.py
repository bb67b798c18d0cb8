"""From options to a run that trains: a new one or a resumed one. Start at `session.py`."""
