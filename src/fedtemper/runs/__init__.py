"""The run directory: its files, checkpoints and older formats."""
