"""The built-in networks, and the checks and adaptations that any network goes through."""
