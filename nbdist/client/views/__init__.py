"""Turns what the ranks report into Documents, which print as text and draw as HTML."""
