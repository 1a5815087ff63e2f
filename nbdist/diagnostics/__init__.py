"""Pure functions from what the ranks report to verdicts, and to the words for them."""
