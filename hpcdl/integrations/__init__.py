"""Plug-ins for other tools."""
