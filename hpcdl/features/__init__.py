"""A net's blobs for every sample, and a classifier on them."""
