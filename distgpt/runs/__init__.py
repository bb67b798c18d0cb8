"""What a run keeps on disk: its checkpoints, its logs, and who is training it."""
