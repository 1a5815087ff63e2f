"""Checks a resume: the steps that run twice are compared with their first run."""
