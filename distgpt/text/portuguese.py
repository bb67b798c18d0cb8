"""The built-in corpus."""

BUILT_IN_NAME = "frases.txt"
