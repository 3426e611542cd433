"""Scaling studies and their predictions."""
