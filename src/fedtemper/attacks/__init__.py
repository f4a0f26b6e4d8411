"""Attacks on pixels in [0, 1], in the L-infinity or the L2 norm."""
