"""From files to tokens. Start at `corpus.py`, which calls the other modules in the order that text flows."""
