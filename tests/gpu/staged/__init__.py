"""`make test-gpu`: as much as a short time on a GPU machine can show, in a report."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
