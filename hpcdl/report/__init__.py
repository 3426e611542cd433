"""Reading run directories: tables, plots, the dashboard and scaling studies."""
