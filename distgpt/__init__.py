"""A multiprocess data-parallel trainer for character-level GPTs on CPUs."""
