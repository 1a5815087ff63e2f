"""What the coordinator knows of its cluster. Nothing here waits."""
