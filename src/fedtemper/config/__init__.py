"""Typed settings and recipes. Nothing here imports torch."""
