"""The failures that users are told about in a sentence, without a traceback."""


class DistgptError(Exception):
    """The work cannot go on. The message gives the cause and, where there is one, the cure."""


class InputError(DistgptError):
    """An option, a text or a checkpoint that the user supplied cannot be used."""
