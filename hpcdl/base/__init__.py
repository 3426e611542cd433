"""Errors, logging, units, text and atomic files: what every other package may use."""
