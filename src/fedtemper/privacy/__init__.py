"""Primitives of secure aggregation and of differential privacy accounting."""
