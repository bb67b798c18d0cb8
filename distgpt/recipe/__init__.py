"""The settings that the user left open. docs/choosing.md gives the rules and their experiments."""
