"""Observes a training loop for silent mistakes. `diagnostics/mistakes.py` judges what it sees."""
