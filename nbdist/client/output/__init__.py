"""Turns what the ranks print and display into what is shown."""
