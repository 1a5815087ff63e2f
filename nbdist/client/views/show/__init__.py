"""These views show what the ranks hold, for `show` and `memory`."""
