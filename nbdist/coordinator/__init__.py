"""The process that owns a cluster: it starts the ranks, runs their jobs, and recovers them."""
