"""A linear head on frozen features, fitted from statistics that add up across sites."""
