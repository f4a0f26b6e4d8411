"""Where client updates run."""
