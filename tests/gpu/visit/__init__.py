"""`make test-gpu`: as much as a short visit to a GPU machine can show, in a report."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
