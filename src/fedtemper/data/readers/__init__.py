"""A reader for each form of data. Each returns `Records`; none decodes an image or makes a split."""
