"""Reads run directories: progress, curves, the dashboard, reports and scaling studies."""
