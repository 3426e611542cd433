"""Timing models."""
