"""Solver, net and site files as validated, typed values."""
