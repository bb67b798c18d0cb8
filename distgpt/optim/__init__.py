"""The optimizer: Adam, and the schedule of its learning rate."""
