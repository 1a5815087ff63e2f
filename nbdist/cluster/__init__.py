"""Starts, watches and heals the ranks. Runs in the kernel or a script, and needs no IPython."""
