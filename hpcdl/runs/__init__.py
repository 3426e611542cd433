"""The run directory: the only code that knows its paths and formats."""
