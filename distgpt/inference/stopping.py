"""`--stop`: cutting a text that arrives in pieces, just before the first stop text in it."""


class StopFilter:
    """Holds back whatever may turn out to begin a stop text, so that no part of one is ever printed."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.stops, self.has_stopped = stops, False
        self._held = ""

    def feed(self, piece: str) -> str:
        """The text that is now certain to come before any stop."""
        text = self._held + piece
        for start in range(len(text)):
            rest = text[start:]
            if rest.startswith(self.stops):
                self.has_stopped, self._held = True, ""
                return text[:start]
            if any(stop.startswith(rest) for stop in self.stops):
                self._held = rest
                return text[:start]
        self._held = ""
        return text

    def flush(self) -> str:
        """What was held back when the text ended. A short stop may lie within the start of a long one."""
        held, self._held = self._held, ""
        return held[: min((held.index(stop) for stop in self.stops if stop in held), default=len(held))]
