"""Puts output and views under a cell, and keeps them live."""
