"""Aggregation of the clients' updates into the one update that the round loop sees."""
