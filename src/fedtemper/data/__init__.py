"""Reading, splitting and partitioning of labeled images."""
