"""What each command does, from checked settings to a run directory or a result."""
