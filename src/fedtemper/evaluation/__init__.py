"""Accuracy and robustness, in float32 and eval mode, with checks for gradient masking."""
