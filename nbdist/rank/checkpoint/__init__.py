"""A rank's part in snapshots: its variables' state, in memory that outlives it and on disk."""
