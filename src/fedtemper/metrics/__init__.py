"""Additive metric states, and the statistics and calibration that are computed from them."""
