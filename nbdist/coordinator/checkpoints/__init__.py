"""The coordinator's side of snapshots: taking, writing and restoring them."""
