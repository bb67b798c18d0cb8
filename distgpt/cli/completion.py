"""Shell completion, by argcomplete. The shell runs the program with the line so far in its environment."""

import os

from distgpt.cli.parser import parsers


def complete() -> int:
    """argcomplete answers the shell and ends the process. Returns a status only if it is not installed."""
    try:
        import argcomplete
    except ImportError:
        return 1
    root, train = parsers("distgpt")
    _, prefix, _, words, _ = argcomplete.split_line(os.environ["COMP_LINE"], int(os.environ["COMP_POINT"]))
    # The variable counts the words that name the program: 1 for `distgpt`, and 3 for `python -m distgpt`.
    first, *_ = *words[int(os.environ["_ARGCOMPLETE"]) :], prefix
    argcomplete.autocomplete(train if first.startswith("-") else root, always_complete_options=False)
    return 0
