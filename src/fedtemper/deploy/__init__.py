"""A federation across machines. Flower carries the messages; only `flower/` imports it."""
