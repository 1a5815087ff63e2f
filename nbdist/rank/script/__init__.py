"""Runs a script on a rank as `python` would, in a process that a notebook can still visit."""
