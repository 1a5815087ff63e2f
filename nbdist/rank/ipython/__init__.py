"""The ipyparallel engine that runs a rank's cells: its shell, output, widgets and prompts."""
