"""What runs at the coordinator, which has no data."""
