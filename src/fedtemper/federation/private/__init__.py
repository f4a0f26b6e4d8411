"""Differentially private gradients (Abadi et al., 2016), clipped after each layer's inputs are whitened."""
