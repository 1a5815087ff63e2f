"""A rank's part in the graphical debugger."""
